"""Runs the workflow function and the handlers inside their interceptors, as workflow code."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

from perdure.decider.event_loop.loop import WorkflowLoop
from perdure.decider.replay.run_info import Info, build_info
from perdure.decider.source_locations import iter_await_chain
from perdure.shared.interception import BaseInterceptor, Call, Chain


class WorkflowChains:
    def __init__(self, interceptors: Iterable[BaseInterceptor] = ()) -> None:
        self.workflow = Chain(interceptors, "intercept_workflow")
        self.handler = Chain(interceptors, "intercept_handler")


NO_APP_INTERCEPTORS = WorkflowChains()


def call_intercepted(
    chain: Chain, kind: str, name: str, function: Callable[..., Any], args: Any, kwargs: Any
) -> Awaitable[Any]:
    call = Call(kind, name, tuple(args), dict(kwargs), build_info(asyncio.get_running_loop()))
    return chain.run(call, partial(_call_function, function, kind != "query"))


async def _call_function(function: Callable[..., Any], may_wait: bool, call: Call[Info]) -> Any:
    result = function(*call.args, **call.kwargs)
    return await result if may_wait and asyncio.iscoroutine(result) else result


def list_own_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    """Omits the frames of interceptors. `frames` and the result are innermost first."""
    return list(takewhile(lambda frame: frame.f_code is not _call_function.__code__, frames))


def list_own_await_chain(coroutine: Any) -> list[FrameType]:
    """Is `iter_await_chain` without the frames of interceptors."""
    return list_own_frames(reversed([*iter_await_chain(coroutine)]))[::-1]


def run_without_waiting(loop: WorkflowLoop, awaitable: Awaitable[Any]) -> Any:
    """Runs the interceptors of a query, which has no task."""
    steps = awaitable.__await__()
    try:
        next(steps)
    except StopIteration as stop:
        return stop.value
    else:
        steps.close()
        loop.reject_mutation("wait in an interceptor")
