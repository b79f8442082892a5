"""Finds the frames of user code in a stack, and formats their locations."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

type SourceLocation = tuple[CodeType, int]  # a code object and a line number

_PERDURE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib") + os.sep


def is_third_party(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@cache
def is_user_code(filename: str) -> bool:
    """All code but Perdure and the standard library counts, third-party packages included."""
    if filename.startswith((_PERDURE_DIRECTORY, "<frozen ")):
        return False
    return is_third_party(filename) or not filename.startswith(_STDLIB_DIRECTORY)


def iter_await_chain(coroutine: Any) -> Iterator[FrameType]:
    """Yields the frames of a suspended coroutine and of those that it awaits, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def list_user_locations(frames: Iterable[FrameType]) -> list[SourceLocation]:
    return [(f.f_code, f.f_lineno) for f in frames if is_user_code(f.f_code.co_filename)]


def list_definition_locations(function: Callable[..., Any] | None) -> list[SourceLocation]:
    code = getattr(function and inspect.unwrap(function), "__code__", None)
    return [(code, code.co_firstlineno)] if code else []


def build_stack_summary(locations: Iterable[SourceLocation]) -> traceback.StackSummary:
    return traceback.StackSummary.from_list(
        [(code.co_filename, line, code.co_qualname, None) for code, line in locations]
    )


def format_editable_location(stack: traceback.StackSummary) -> str:
    """Returns "file:line" of the innermost frame, preferring the application's own files."""
    frames = [frame for frame in stack if not frame.filename.startswith("<")] or stack
    frames = [frame for frame in frames if not is_third_party(frame.filename)] or frames
    return f"{frames[-1].filename}:{frames[-1].lineno}"


def build_user_traceback(error: BaseException) -> traceback.TracebackException:
    """Keeps only user frames in the traceback of `error`, its causes and its group members."""
    tracebacks = [traceback.TracebackException.from_exception(error)]
    for current in tracebacks:
        current.stack[:] = [frame for frame in current.stack if is_user_code(frame.filename)]
        linked = (current.__cause__, current.__context__, *(current.exceptions or ()))
        tracebacks.extend(other for other in linked if other is not None)
    return tracebacks[0]
