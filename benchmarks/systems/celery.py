"""Celery's chains and groups on Redis. They keep no history, so Redis writes nothing to disk."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import celery  # type: ignore[import-untyped]

from benchmarks.harness.workloads import Runner, Shape, increment_value
from benchmarks.systems import start_python_module
from tests.support.servers import RedisServer

THREAD_COUNT = 4  # Saturates the worker. More threads only contend for the caller's GIL.
app = celery.Celery("bench")
app.conf.update(worker_prefetch_multiplier=64)

step = app.task(increment_value, name="step")
inner_step = app.task(increment_value, name="inner_step", ignore_result=True)


def run_blocking(shape: Shape, value: Any, step_count: int) -> Any:
    if shape == "fan_out":
        return sum(celery.group(step.s(value + offset) for offset in range(step_count))().get())
    if step_count == 1:
        return step.delay(value).get()
    middle_steps = [inner_step.s() for _ in range(step_count - 2)]
    return celery.chain(inner_step.s(value), *middle_steps, step.s())().get()


@asynccontextmanager
async def open_system(_variant: str, directory: Path) -> AsyncIterator[tuple[Runner, str]]:
    options = "--pool solo --without-gossip --without-mingle --without-heartbeat"
    arguments = ["--app", __name__, "worker", *options.split()]
    with RedisServer(appendonly="no") as redis, ThreadPoolExecutor(THREAD_COUNT) as executor:
        os.environ.update(CELERY_BROKER_URL=redis.url, CELERY_RESULT_BACKEND=redis.url)
        with start_python_module(directory, "celery", *arguments) as worker:
            worker.wait_for_log("[queues]")
            loop = asyncio.get_running_loop()

            async def run_workflow(shape: Shape, value: Any, step_count: int) -> Any:
                return await loop.run_in_executor(executor, run_blocking, shape, value, step_count)

            yield run_workflow, f"{version('celery')} on Redis without persistence; solo pool."
