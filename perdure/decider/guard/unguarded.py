"""Suspends the determinism guard for the validators and default factories of a payload."""

from collections.abc import Callable

from perdure.decider.event_loop.asyncio_compat import get_running_loop_or_none
from perdure.decider.event_loop.loop import WorkflowLoop


def call_unguarded[**P, R](function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    loop = get_running_loop_or_none()
    if not (isinstance(loop, WorkflowLoop) and loop.guard_enabled):
        return function(*args, **kwargs)
    loop.guard_enabled = False
    try:
        return function(*args, **kwargs)
    finally:
        loop.guard_enabled = True
