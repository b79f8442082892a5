"""A small app with a retry, a child workflow and a workflow bug."""

import asyncio
import logging

from perdure import Retry, activity, workflow

logger = logging.getLogger("shop")


@activity.define(retry=Retry(initial=0.01))
def charge() -> None:
    logger.warning("charging")
    if activity.info().attempt == 1:
        raise ConnectionError("refused")


@activity.define
async def pack() -> None: ...


@workflow.define
async def shipping() -> None:
    await pack()


@workflow.define
async def checkout() -> str:
    logger.warning("checking out")
    await charge()
    await workflow.run_child(shipping)
    return "done"


@workflow.define
async def buggy() -> float:
    return 1 / 0


@workflow.define
async def unserved() -> None:
    await asyncio.gather(*(activity.named("engrave", queue="metal")() for _ in range(3)))


@activity.define
def read_trace() -> list:
    from opentelemetry import baggage, trace  # A test checks that the app alone imports none of it.

    span = trace.get_current_span().get_span_context()
    return [baggage.get_baggage("plan"), span.trace_state.to_header(), span.span_id]


read_trace_in_process = activity.define(name="in_process", process=True)(read_trace.function)
