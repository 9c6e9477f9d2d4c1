"""The options that several verbs share. Their values are checked by the code that uses them."""

from typing import Annotated, Any

import typer


def option(name: str, help: str) -> Any:
    """`name` is as the help shows it: "--json", or "--arch ARCH"."""
    flag, _, metavar = name.partition(" ")
    return typer.Option(flag, metavar=metavar or None, help=help, show_default=False)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


Arch = Annotated[
    str | None,
    option("--arch ARCH", "From sm_75 to sm_121a, such as sm_89. Default: the GPU's, or else sm_90a."),
]
Dtype = Annotated[str | None, option("--dtype TYPE", "bf16 (default), fp16, fp32, tf32, e4m3, e5m2 or int8.")]
Layout = Annotated[
    str | None,
    option("--layout ABC", "Row- or column-major, for A, B and the output. Default: rcr, as F.linear."),
]
Families = Annotated[
    str | None, option("--families NAMES", "Kernel families, such as cutlass,hopper. Default: all.")
]
Tokens = Annotated[str | None, option("--tokens M,...", "Values of M, as 1,16,512, or a range, as 1-4096.")]
Tp = Annotated[int | None, option("--tp N", "Split a model's layers over N tensor-parallel ranks.")]
Weights = Annotated[
    str | None, option("--weights FORMAT", "Quantize 16-bit weights: int4, int8, e4m3, mxfp4 or nvfp4.")
]
Activations = Annotated[
    str | None, option("--activations FORMAT", "With --weights, round the rows too: e4m3 or int8.")
]
GroupSize = Annotated[int | None, option("--group-size N", "Weights that share a scale; -1 for a whole row.")]
Ray = Annotated[
    str | None,
    option("--ray ADDRESS|auto|local", "Build and time on a Ray cluster. local starts one on this machine."),
]
Json = Annotated[bool, option("--json", "Print JSON.")]
