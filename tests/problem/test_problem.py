import json
import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_epilogues import random_epilogue

from autogemm import Problem, epilogue
from autogemm.cache import store
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.epilogue import ACC, OPERATIONS, UP, Const, Epilogue, Input, Scalar, Width, call
from autogemm.errors import InputError
from autogemm.kernel import Candidate, Failure, Kernel, Knobs
from autogemm.problem import parse_shape
from autogemm.problem.span import Span
from autogemm.runtime.evaluate import evaluate
from autogemm.tuning import samples

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 10**6).map(random.Random)


@st.composite
def problems(draw, smallest=1, largest=2**31 - 1):
    sizes = st.integers(smallest, largest)
    op = draw(st.sampled_from(["matmul", "matmul", "gated_linear", "scaled_mm", "grouped_mm"]))
    choices = {
        "matmul": {
            "dtype": ["fp16", "bf16", "fp32", "int8"],
            "layout": [a + b + out for a in "rc" for b in "rc" for out in "rc"],
            "batch": [1, 3],
        },
        "gated_linear": {"dtype": ["fp16", "fp32"]},
        "scaled_mm": {"dtype": ["e4m3"], "scaling": ["tensor", "row", "block"], "fast_accum": [False, True]},
        "grouped_mm": {"layout": ["rcr", "rrr"], "batch": [2, 5]},
    }[op]
    fields = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    if draw(st.booleans()):
        fields["epilogue"] = random_epilogue(draw(seeds), gated=op == "gated_linear")
    return Problem(draw(sizes), draw(sizes), draw(sizes), op=op, **fields)


def applications(arguments):
    def of(op):
        width = [Width(64)] * (op in ("swap_halves", "head_mean"))
        values = st.tuples(*[arguments] * (OPERATIONS[op].arity - len(width)))
        return values.map(lambda args: call(op, *args, *width))

    return st.sampled_from(sorted(OPERATIONS)).flatmap(of)


constants = st.floats(width=32, allow_nan=False, allow_infinity=False).map(Const)
expressions = st.recursive(st.just(ACC) | constants, applications, max_leaves=8)
trials = st.builds(
    Trial,
    st.builds(
        Candidate,
        st.builds(
            Kernel, st.text(), st.text(), st.dictionaries(st.text(), st.lists(st.integers()), max_size=2)
        ),
        st.builds(Knobs, st.integers(0, 16), st.integers(1, 16), st.integers(0, 1)),
    ),
    st.none() | st.text("0123456789abcdef", min_size=32, max_size=32),
    st.none() | st.floats(1e-3, 1e9),
    st.floats(0, 1),
    st.none() | st.builds(Failure, st.just("wrong"), st.text()),
)


@quick
@given(problems())
def test_a_problem_survives_json_and_is_already_normal(problem):
    assert Problem.from_json(json.loads(json.dumps(problem.to_json()))) == problem == problem.replace()


@quick
@given(problems().filter(lambda problem: problem.op == "matmul"))
def test_transposing_twice_changes_nothing(problem):
    assert problem.transposed().flops == problem.flops
    assert problem.transposed().transposed() == problem


@quick
@given(problems(2, 40))
def test_tensors_laid_out_as_a_problem_says_pose_that_problem(problem):
    """Otherwise what `autogemm tune` stores, no call would find."""
    assert samples.sample(problem, torch.device("cpu")).problem() == problem


@quick
@given(expressions)
def test_an_epilogue_reads_back_from_its_text(node):
    written = Epilogue((ACC - node * Input("row", 0, "fp16") / Scalar(0), node))
    assert epilogue.parse(str(written)) == written


@quick
@given(
    st.lists(st.sampled_from([*"()+-*/,.e0 1\n\0#", "acc", "up", "row0", "gelu", "bias", "s0"])).map("".join)
)
def test_any_text_gives_an_epilogue_or_one_line(text):
    try:
        assert ACC in Problem(1, 1, 1, epilogue=text).expression.nodes
    except InputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("op", [name for name, operation in OPERATIONS.items() if operation.definition])
def test_a_definition_agrees_with_torch(op):
    x = torch.linspace(-9, 9, 101, dtype=torch.float64)
    known, arguments = {ACC: x, UP: x.flip(0) / 2}, (ACC, UP, Const(2.0))[: OPERATIONS[op].arity]
    (defined,) = evaluate(Epilogue((OPERATIONS[op].definition(*arguments),)), known, (), ())
    (named,) = evaluate(Epilogue((call(op, *arguments),)), known, (), ())
    torch.testing.assert_close(defined, x.maximum(known[UP]).clamp(max=2) if op == "clamp" else named)


@settings(quick, max_examples=40)
@given(problems(), st.lists(trials, max_size=3).map(tuple))
def test_a_result_survives_the_store(problem, tried):
    first = Result(
        problem, "GPU", "sm_90a", (Trial(TORCH, time_us=2.5),), tried, {"x": "full"}, {"nvcc": None}
    )
    result = replace(first, earlier=(first,))
    store.save("any-gpu", result)
    loaded = store.load("any-gpu", problem)
    store.path("any-gpu", Span.exactly(problem)).unlink()
    assert loaded == result
    assert loaded.to_json() == result.to_json()


@quick
@given(problems(), st.integers(1, 5000), st.integers(1, 40))
def test_a_resized_problem_is_one_that_was_made_at_that_size(problem, m, groups):
    assert problem.bytes_moved
    resized, made = problem.resized(m=m, k=128 * groups), problem.replace(m=m, k=128 * groups)
    assert (resized, resized.bytes_moved, resized.signature) == (made, made.bytes_moved, made.signature)
    with pytest.raises(InputError, match="m must be"):
        problem.resized(m=0)


def test_every_field_and_the_gpu_are_in_the_key():
    base, fp8 = Problem(64, 64, 64), Problem(64, 64, 64, dtype="e4m3")
    changes = [{"m": 65}, {"n": 72}, {"k": 72}, {"batch": 2}, {"layout": "rrr"}, {"out_dtype": "fp32"}]
    changes += [{"epilogue": "bias"}, {"alignment": (2, 16, 16)}, {"parts": (32, 32)}, {"op": "grouped_mm"}]
    distinct = [base, fp8, *(base.replace(**change) for change in changes)]
    distinct += [
        fp8.replace(**change) for change in ({"scaling": "row"}, {"fast_accum": True}, {"b_dtype": "e5m2"})
    ]
    distinct += [Problem(64, 64, 64, dtype=dtype) for dtype in ("fp16", "fp32", "tf32")]
    assert len(
        {store.path(gpu, Span.exactly(problem)) for gpu in ("h100", "h200") for problem in distinct}
    ) == 2 * len(distinct)


def test_keys_are_the_same_in_every_release():
    path = store.path("gpu", Span.exactly(Problem(16, 4096, 4096, epilogue="bias,gelu")))
    assert path.parts[-2:] == ("12ba6e9a2e67bb02b9e683159d1f3eaa", "m16.k4096.batch1.json")


def test_spellings_of_one_problem_are_equal():
    plain = Problem(8, 16, 32, epilogue="bias,gelu")
    assert plain == Problem(
        8, 16, 32, op="linear", dtype=torch.bfloat16, layout="RCR", epilogue="gelu(acc+row0_bf16)"
    )
    assert plain == plain.replace(scaling="", parts=[16], alignment=[16, 16, 16])
    assert Problem(8, 16, 32, op="gated_linear").epilogue == "silu(acc) * up"
    assert parse_shape(" 8×16X32 ") == (8, 16, 32)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"m": 0}, "m must be"),
        ({"k": 2**31}, "k must be"),
        ({"n": math.nan}, "n must be"),
        ({"batch": True}, "batch must be"),
        ({"dtype": "fp64"}, "dtype must be"),
        ({"layout": "nt"}, "layout is"),
        ({"scaling": "row"}, "belong to scaled_mm"),
        ({"alignment": 16}, "alignment must be"),
        ({"alignment": (1, 16, 16)}, "alignment is"),
        ({"alignment": (16, 16)}, "alignment is"),
        ({"parts": (3,)}, "add up to n"),
        ({"parts": 3}, "parts must be"),
        ({"epilogue": ["bias", "gelu"]}, "epilogue must be text"),
        ({"epilogue": "swish"}, "unknown epilogue step"),
        ({"epilogue": "acc * up"}, "gated_linear"),
        ({"epilogue": "acc + row1"}, "from 0"),
        ({"epilogue": "acc" + "+1" * 400}, "epilogue"),
        ({"epilogue": "acc + system('x')"}, "cannot hold"),
    ],
)
def test_a_bad_field_is_named(fields, cause):
    with pytest.raises(InputError, match=cause):
        Problem(**{"m": 8, "n": 8, "k": 8, **fields})
