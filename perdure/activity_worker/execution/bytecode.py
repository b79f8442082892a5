"""Finds the instructions of a function at which an exception can be raised without a leak."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

# A statement starts with a load. `try` does not, so it is never separated from an acquisition.
RAISE_OPNAME_PREFIXES = ("LOAD_", "CALL")


class Offsets(NamedTuple):
    raise_points: set[int]
    cleanup: set[int]  # in a `finally` block, or exiting a `with` block


@lru_cache(maxsize=1_024)
def classify_offsets(code: CodeType) -> Offsets:
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    handlers = {
        offset: entry.target
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    raise_points = {i.offset for i in instructions if i.opname.startswith(RAISE_OPNAME_PREFIXES)}
    # A loop's jump can be outside the range of the enclosing handler, so its target is used.
    raise_points |= {i.argval for i in instructions if i.opname == "JUMP_BACKWARD"}
    with_exits = set(_find_with_exits(instructions))
    finally_blocks = set(_find_finally_blocks(instructions, handlers))
    return Offsets(raise_points - with_exits, with_exits | finally_blocks)


def _find_with_exits(instructions: list[dis.Instruction]) -> Iterator[int]:
    """An exit has the source position of the call to `__enter__`."""
    entering_positions, entered_positions = None, set()
    for instruction in instructions:
        if instruction.positions in entered_positions:
            yield instruction.offset
        elif instruction.opname == "LOAD_SPECIAL":
            entering_positions = instruction.positions
        elif instruction.opname == "CALL" and instruction.positions == entering_positions:
            entered_positions.add(entering_positions)


def _find_finally_blocks(
    instructions: list[dis.Instruction], handlers: dict[int, int]
) -> Iterator[int]:
    """The compiler emits a `finally` block for each normal exit, and once for exceptions."""
    handlers_by_source, opnames_by_handler = defaultdict(set), defaultdict(list)
    for instruction in instructions:
        handler = handlers.get(instruction.offset)
        handlers_by_source[instruction.positions, instruction.opname].add(handler)
        opnames_by_handler[handler].append(instruction.opname)
    # An `except` clause matches or discards the exception, and a `finally` block does neither.
    finally_handlers = {
        handler
        for handler, opnames in opnames_by_handler.items()
        if opnames[0] == "PUSH_EXC_INFO" and opnames[1:2] != ["POP_TOP"]
        if {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"}.isdisjoint(opnames)
    }
    for instruction in instructions:
        is_copied = len(handlers_by_source[instruction.positions, instruction.opname]) > 1
        if is_copied or handlers.get(instruction.offset) in finally_handlers:
            yield instruction.offset


def is_calling_sleep(frame: FrameType) -> bool:
    # A call's source position starts where the expression that names its function does.
    starts = [
        (instruction.argval, instruction.positions[0:4:2])
        for instruction in dis.get_instructions(frame.f_code)
        if instruction.offset <= frame.f_lasti and instruction.positions
    ]
    return ("sleep", starts[-1][1]) in starts
