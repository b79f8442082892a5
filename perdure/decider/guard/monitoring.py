"""The `sys.monitoring` tool id of the guard and the watchdog, and the code that they exempt."""

import gc
import sys
import weakref
from collections.abc import Iterable
from functools import cache
from types import CodeType, FrameType

# Code runs with no timeout while one of these importers or debuggers is on the stack.
_UNTIMED_PACKAGES = {
    *("importlib", "_frozen_importlib"),
    *("bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy"),
}
# These packages read files and clocks, but return nothing nondeterministic to workflow code.
_EXEMPT_PACKAGES = _UNTIMED_PACKAGES | {
    *("zipimport", "encodings", "zoneinfo", "_strptime", "mimetypes"),
    *("logging", "structlog", "loguru", "opentelemetry", "sentry_sdk", "rich", "prometheus_client"),
    *("traceback", "linecache", "warnings", "_py_warnings", "inspect", "coverage", "_pytest"),
}


@cache
def get_tool_id() -> int:
    for tool_id in (4, 3, 5, 2):  # Python reserves neither 4 nor 3
        if sys.monitoring.get_tool(tool_id) is None:
            sys.monitoring.use_tool_id(tool_id, "perdure")
            return tool_id
    raise RuntimeError("the determinism guard needs a sys.monitoring tool id, and none is free")


def set_local_events(code: CodeType, events: int, *, enabled: bool) -> None:
    """Enables or disables `events` for `code`, and leaves its other events as they are."""
    current = sys.monitoring.get_local_events(get_tool_id(), code)
    updated = current | events if enabled else current & ~events
    sys.monitoring.set_local_events(get_tool_id(), code, updated)


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_exempt(frames: Iterable[FrameType]) -> bool:
    return any(_get_package(f) in _EXEMPT_PACKAGES or _is_finalizer(f) for f in frames)


def _is_finalizer(frame: FrameType) -> bool:
    """The garbage collector runs finalizers and its callbacks on top of any stack."""
    code = frame.f_code
    return (
        code.co_name == "__del__"
        or code is weakref.finalize.__call__.__code__
        or any(code is getattr(callback, "__code__", None) for callback in gc.callbacks)
    )


def is_importing_or_debugging(frames: Iterable[FrameType]) -> bool:
    return any(_get_package(frame) in _UNTIMED_PACKAGES for frame in frames)
