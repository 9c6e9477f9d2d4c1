"""What --weights does to a problem."""

from dataclasses import replace

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.formats import Packing
from autogemm.problem.signature import ALIGNED
from autogemm.workloads.reading import Reading
from autogemm.workloads.workload import Row


def problem(plain: Problem, packing: Packing) -> Problem:
    """The problem with packed weights, which set the order and the alignment of B."""
    a, _, out = plain.alignment
    return plain.replace(
        layout=f"{plain.layout[0]}c{plain.layout[2]}",
        alignment=(a, ALIGNED, out),
        weights=packing.name,
        group_size=packing.group_size,
        zero_points=packing.zero_points,
    )


def row(plain: Row, reading: Reading) -> Row:
    """The row with --weights applied; or as it was, with a note, if its B cannot be packed."""
    own = plain.problem
    if not reading.packing or own.weights:
        return plain
    try:
        if own.dtype not in dtypes.HALF:
            raise InputError("they are not in 16 bits")
        if own.along_k:
            raise InputError("they are gradients")
        if own.op != "grouped_mm" and (
            own.layout != "rcr" or own.batch > 1 or plain.varies not in (None, "m")
        ):
            raise InputError("their layout, batch or varying size is not that of a linear layer")
        return replace(plain, problem=problem(own, reading.packing))
    except InputError as error:
        reading.note(f"--weights leaves some problems as they are: {error}")
        return plain
