"""The baseline workflows: no-op activities, in sequence and in parallel.

Histories contain these type names, so their lengths affect the measured Redis bytes per run.
"""

import asyncio
from typing import Any

from perdure import activity, workflow


@activity.define
async def step(value: int) -> int:
    return value + 1


@workflow.define
async def chain(value: int, step_count: int) -> int:
    for _ in range(step_count):
        value = await step(value)
    return value


@workflow.define
async def fan_out(value: int, step_count: int) -> int:
    return sum(await asyncio.gather(*(step(value + offset) for offset in range(step_count))))


@activity.define
async def document_step(document: dict[str, Any]) -> dict[str, Any]:
    return document | {"counter": document["counter"] + 1}


@workflow.define
async def document_chain(document: dict[str, Any], step_count: int) -> dict[str, Any]:
    for _ in range(step_count):
        document = await document_step(document)
    return document
