"""Workflows with a long history, many children, or many open runs."""

import asyncio
import random
from base64 import b64encode

from benchmarks.apps.plain import chain, fan_out, step
from perdure import activity, workflow

__all__ = ["chain", "fan_out", "step"]

WINDOW_STEP_COUNT = 100
FAN_OUT_SIZE = 1000
MESSAGE_BYTES = 2200
WINDOW_TURN_COUNT = 10


@workflow.define
class LongChain:
    """Times its first and last WINDOW_STEP_COUNT steps, then stays open to be replayed."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []
        self.value = 0
        self.finished = False

    async def run(self, step_count: int) -> None:
        for count in (WINDOW_STEP_COUNT, step_count - 2 * WINDOW_STEP_COUNT, WINDOW_STEP_COUNT):
            self.timestamps.append(workflow.now().timestamp())
            for _ in range(count):
                self.value = await step(self.value)
        self.timestamps.append(workflow.now().timestamp())
        self.finished = True
        await workflow.wait_until(lambda: False)

    @workflow.update
    async def wait_for_timestamps(self) -> list[float]:
        await workflow.wait_until(lambda: self.finished)
        return self.timestamps

    @workflow.query
    def get_step_count(self) -> int:
        return self.value


@workflow.define
async def tree(child_count: int) -> int:
    """Returns the sum of the integers from 1 to `child_count * FAN_OUT_SIZE`."""
    offsets = range(0, child_count * FAN_OUT_SIZE, FAN_OUT_SIZE)
    runs = (workflow.run_child(fan_out, offset, FAN_OUT_SIZE) for offset in offsets)
    return sum(await asyncio.gather(*runs))


@workflow.define
async def sleeper(deadline_s: float) -> float:
    """Sleeps until `deadline_s`, and returns the timer's delay past it in seconds."""
    await asyncio.sleep(deadline_s - workflow.now().timestamp())
    return workflow.now().timestamp() - deadline_s


def build_message(turn: int) -> dict[str, str]:
    """Its content is random, so compression alone cannot shrink it."""
    content = b64encode(random.Random(turn).randbytes(MESSAGE_BYTES * 3 // 4)).decode()
    return {"role": "assistant", "content": content}


@activity.define
async def reply(messages: list[dict[str, str]]) -> dict[str, str]:
    return build_message(len(messages))


@workflow.define
async def conversation(turn_count: int) -> tuple[list[dict[str, str]], list[float]]:
    """Passes every message to every step. Returns them, and the time of each turn's start."""
    messages: list[dict[str, str]] = []
    timestamps = []
    for _ in range(turn_count):
        timestamps.append(workflow.now().timestamp())
        messages.append(await reply(messages))
    return messages, timestamps


@activity.define
async def count_characters(text: str) -> int:
    return len(text)


@workflow.define
async def large_decision(size_mb: int) -> int:
    """Schedules `size_mb` activities in one decision, each with 1 MB of random text."""

    async def count_random_text() -> int:
        return await count_characters(b64encode(workflow.random().randbytes(3 * 2**18)).decode())

    return sum(await asyncio.gather(*(count_random_text() for _ in range(size_mb)))) // 2**20
