"""Builds a traceback from source locations, for an error that was not raised at them."""

import sys
from collections.abc import Sequence
from types import FunctionType, TracebackType
from typing import Any

type FrameLocation = tuple[str, int, str]  # a file, a line number and a function's name


def _get_frame(get_frame: Any = sys._getframe) -> Any: return get_frame()  # fmt: skip


def build_traceback(locations: Sequence[FrameLocation]) -> TracebackType | None:
    """`locations` are outermost first. Error trackers group and display errors by these frames."""
    traceback = None
    for filename, line, name in reversed(locations):
        code = _get_frame.__code__.replace(co_filename=filename, co_name=name, co_firstlineno=line)
        frame = FunctionType(code, {})(sys._getframe)
        traceback = TracebackType(traceback, frame, -1, line)
    return traceback
