"""DBOS, a library: steps run in the caller's process, and each is recorded in the database."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dbos import DBOS

from benchmarks.harness.workloads import Runner, Shape, increment_value
from benchmarks.systems import create_postgres_server

THREAD_COUNT = 2  # More threads contend for the GIL and the database, and reduce throughput.


@DBOS.step()
def step(value: Any) -> Any:
    return increment_value(value)


@DBOS.workflow()
def chain(value: Any, step_count: int) -> Any:
    for _ in range(step_count):
        value = step(value)
    return value


@DBOS.step()
async def concurrent_step(value: int) -> int:
    return value + 1


@DBOS.workflow()
async def fan_out(value: int, step_count: int) -> int:
    return sum(
        await asyncio.gather(*(concurrent_step(value + offset) for offset in range(step_count)))
    )


@asynccontextmanager
async def open_system(variant: str, directory: Path) -> AsyncIterator[tuple[Runner, str]]:
    with (
        create_postgres_server() if variant == "postgres" else nullcontext() as postgres,
        ThreadPoolExecutor(THREAD_COUNT) as executor,
    ):
        url = postgres.url if postgres else f"sqlite:///{directory}/dbos.sqlite"
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "WARNING"})
        DBOS.launch()
        loop = asyncio.get_running_loop()

        async def run_workflow(shape: Shape, value: Any, step_count: int) -> Any:
            if shape == "chain":
                return await loop.run_in_executor(executor, chain, value, step_count)
            return await fan_out(value, step_count)

        description = f"{version('dbos')}; steps in the caller's process, {THREAD_COUNT} threads."
        try:
            yield run_workflow, description
        finally:
            await asyncio.to_thread(DBOS.destroy)
