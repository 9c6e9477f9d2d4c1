"""How numbers and results read, in the terminal and in the report alike."""

from autogemm.cache.results import Result

NOTHING = "–"


def number(value: float | None) -> str:
    """To three significant digits or more, and never with an exponent."""
    if value is None:
        return NOTHING
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def duration(us: float) -> str:
    scale, unit = (1e6, "s") if us >= 1e6 else (1e3, "ms") if us >= 1e3 else (1, "µs")
    return f"{number(us / scale)} {unit}"


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'' if how_many == 1 else 's'}"


def is_faster(result: Result) -> bool:
    """Than torch, by more than the noise."""
    return result.speedup is not None and result.speedup - 1 > (result.noise or 0)


def ratio(result: Result) -> str:
    if result.speedup is None:
        return NOTHING
    if result.winner == result.baseline:
        return "1.00×"
    return f"{f'{result.speedup:.2f}×' if is_faster(result) else 'same'} ±{result.noise:.1%}"


def winner(result: Result) -> str:
    if result.winner != result.baseline:
        return f"{result.family} {result.kernel}"
    best = result.best_generated
    if not (best and best["time_us"] and result.time_us):
        return "torch"
    ours = f"{number(best['time_us'])} µs, {result.time_us / best['time_us']:.2f}×"
    return f"torch (our best: {best['family']} {best['kernel']}, {ours})"
