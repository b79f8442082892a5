"""Workflows that report which process ran them."""

import asyncio
import os
import time
from pathlib import Path

from perdure import activity, workflow


@activity.define
async def get_pid(text: str = "") -> int:
    return os.getpid()


@activity.define
async def wait_for_file(path: str) -> tuple[int, int]:
    """Creates `path`.PID.ATTEMPT, and returns the pid and the attempt once `path` exists."""
    Path(f"{path}.{os.getpid()}.{activity.info().attempt}").touch()
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return os.getpid(), activity.info().attempt


@activity.define
async def block_event_loop(path: str) -> int:
    Path(f"{path}.{os.getpid()}").touch()
    while not Path(path).exists():
        time.sleep(0.01)
    return activity.info().attempt


@workflow.define
async def list_pids(step_count: int, text: str = "") -> list[int]:
    return [await get_pid(text) for _ in range(step_count)]


@workflow.define
async def wait_in_parallel(path: str, count: int) -> list[tuple[int, int]]:
    return await asyncio.gather(*(wait_for_file(path) for _ in range(count)))


@workflow.define
async def block(path: str) -> int:
    return await block_event_loop(path)


@workflow.define
async def hash_text(text: str) -> int:
    return hash(text)
