"""Reads a binary's machine code."""

import re
import subprocess

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(.*?)\s*;")
_WRITE = re.compile(r"(?!BAR|\w*SETP|WARPSYNC|SYNCS)(\S+) (?:P[T\d], )?R(\d+)[,.]")
_MOST_GROUPS = 4  # in flight, which bounds the walk


def listing(path):
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def overwritten_fragments(function):
    """The instructions that, on some path, write to the left operand of a wgmma in flight."""
    code = {int(at, 16): (guard, text) for at, guard, text in _INSTRUCTION.findall(function)}
    waiting, seen, found = [(0, (frozenset(),))], set(), set()
    while waiting:
        if (state := waiting.pop()) in seen or state[0] not in code:
            continue
        seen.add(state)
        (at, groups), (guard, text) = state, code[state[0]]
        if _written(text) & frozenset().union(*groups):
            found.add(text)
        groups = _after(text, groups)
        if target := re.match(r"BRA.* 0x(\w+)", text):
            waiting.append((int(target[1], 16), groups))
        if guard or not re.fullmatch(r"BRA 0x\w+|EXIT", text):
            waiting.append((at + 16, groups))
    return found


def _written(text):
    if not (write := _WRITE.match(text)):
        return set()
    count = 4 if ".128" in write[1] else 2 if re.search(r"\.64\b|WIDE|CS2R", write[1]) else 1
    return set(range(int(write[2]), int(write[2]) + count))


def _after(text, groups):
    """The fragments of each group of MMAs in flight. The last group is still open."""
    if fragment := re.match(r"\wGMMA\S+ R\d+, R(\d+),", text):
        groups = *groups[:-1], groups[-1].union(range(int(fragment[1]), int(fragment[1]) + 4))
    if re.match(r"\wGMMA.*gsb0", text):
        return *groups[-_MOST_GROUPS:], frozenset()
    if wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", text):
        return groups[-1 - int(wait[1]) :]
    return groups
