"""The workflows that the scenarios need in addition to those of `tests.support.checkers.app`."""

import asyncio
import os

from perdure import Retry, activity, workflow
from tests.support.checkers.operation_log import OperationType, record_operation
from tests.support.polling import wait_until


@activity.define
async def echo_value(value: int) -> int:
    return value


@activity.define
async def count_characters(text: str) -> int:
    return len(text)


@activity.define(retry=Retry(attempts=1))
async def wait_for_file(path: str) -> int:
    """Returns its attempt number. It has one attempt, so a crash attributed to it fails it."""
    info = activity.info()
    record_operation(OperationType.WORKER_IDENTIFIED, info.workflow_id, value=os.getpid())
    await wait_until(lambda: os.path.exists(path), f"{path} to exist", 600)
    return info.attempt


@workflow.define
async def probe() -> int:
    return await echo_value(1)


@workflow.define
async def long_task(release_path: str) -> int:
    return await wait_for_file(release_path)


@workflow.define
async def repeated_fan_out(round_count: int, tasks_per_round: int) -> int:
    total = 0
    for _ in range(round_count):
        total += sum(await asyncio.gather(*(echo_value(1) for _ in range(tasks_per_round))))
    return total


@workflow.define
async def large_decision(task_count: int, input_length: int) -> int:
    """Schedules all its activities in one decision task."""
    calls = (count_characters("x" * input_length) for _ in range(task_count))
    return sum(await asyncio.gather(*calls))


@workflow.define
class PayloadHolder:
    """Keeps `payload` in the store until it is released, and then writes a second copy."""

    def __init__(self) -> None:
        self.is_released = False

    async def run(self, payload: str) -> int:
        await workflow.wait_until(lambda: self.is_released)
        return await count_characters(payload)

    @workflow.signal
    def release(self, padding: str = "") -> None:
        self.is_released = True
