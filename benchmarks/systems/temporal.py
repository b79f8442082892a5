"""Temporal's development server, in memory. Executed as a script, this module is its worker."""

import asyncio
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from benchmarks.harness.workloads import Runner, Shape, increment_value
from benchmarks.systems import find_executable, start_python_module
from tests.support.managed_process import (
    LOOPBACK,
    ManagedProcess,
    accepts_connections,
    find_free_port,
)
from tests.support.polling import wait_until

TASK_QUEUE = "bench"
# The first three default to 20 polls per second, which delays every step by 50 ms.
RATE_LIMITS = (
    "history.transferProcessorMaxPollRPS",
    "history.timerProcessorMaxPollRPS",
    "history.visibilityProcessorMaxPollRPS",
    "history.rps",
    "history.persistenceMaxQPS",
    "matching.rps",
    "matching.persistenceMaxQPS",
    "frontend.rps",
    "frontend.namespaceRPS",
)


@activity.defn
async def step(value: Any) -> Any:
    return increment_value(value)


async def run_step(value: Any) -> Any:
    return await workflow.execute_activity(step, value, start_to_close_timeout=timedelta(minutes=1))


@workflow.defn(name="chain")
class Chain:
    @workflow.run
    async def run(self, value: Any, step_count: int) -> Any:
        for _ in range(step_count):
            value = await run_step(value)
        return value


@workflow.defn(name="fan_out")
class FanOut:
    @workflow.run
    async def run(self, value: int, step_count: int) -> int:
        return sum(
            await asyncio.gather(*(run_step(value + offset) for offset in range(step_count)))
        )


async def run_worker(address: str) -> None:
    await Worker(
        await Client.connect(address),
        task_queue=TASK_QUEUE,
        workflows=[Chain, FanOut],
        activities=[step],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=1000,
        max_concurrent_workflow_tasks=200,
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(16),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(16),
    ).run()


@asynccontextmanager
async def open_system(_variant: str, directory: Path) -> AsyncIterator[tuple[Runner, str]]:
    executable = find_executable("temporal", "conda-forge's temporalio-cli", "temporal/bin")
    port = find_free_port()
    address = f"{LOOPBACK}:{port}"
    options = f"--headless --log-level error --ip {LOOPBACK} --port {port}".split()
    options += [f"--dynamic-config-value={name}=100000" for name in RATE_LIMITS]
    with ManagedProcess(
        [executable, "server", "start-dev", *options], directory / "temporal.log"
    ) as server:
        server.wait_until(lambda: accepts_connections(port), "Temporal to listen")
        client = await Client.connect(address, lazy=True)

        async def has_namespace() -> bool:
            with suppress(RPCError, RuntimeError):
                await client.count_workflows()
                return True
            return False

        async def run_workflow(shape: Shape, value: Any, step_count: int) -> Any:
            return await client.execute_workflow(
                shape, args=[value, step_count], id=str(uuid.uuid4()), task_queue=TASK_QUEUE
            )

        await wait_until(has_namespace, "Temporal to create its namespace")
        release = subprocess.check_output([executable, "--version"], text=True).strip()
        description = f"{release}, rate limits raised; SDK {version('temporalio')}, no sandbox."
        with start_python_module(directory, __name__, address):
            yield run_workflow, description


if __name__ == "__main__":
    uvloop.run(run_worker(sys.argv[1]))
