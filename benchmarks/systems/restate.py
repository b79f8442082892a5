"""Restate's server, and its Python SDK under granian, which serves this module's `app`."""

import subprocess
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import aiohttp
import restate

from benchmarks.harness.workloads import Runner, Shape, increment_value
from benchmarks.systems import find_executable, start_python_module
from tests.support.managed_process import (
    LOOPBACK,
    ManagedProcess,
    accepts_connections,
    find_free_port,
)
from tests.support.polling import wait_until

activities = restate.Service("activities")


async def add_one(value: Any) -> Any:
    return increment_value(value)


@activities.handler()
async def dispatched_step(_context: restate.Context, value: Any) -> Any:
    return await add_one(value)


def build_workflows(
    variant: str, run_step: Callable[[restate.Context, Any], Awaitable[Any]]
) -> list[restate.Workflow]:
    chain, fan_out = restate.Workflow(f"chain_{variant}"), restate.Workflow(f"fan_out_{variant}")

    @chain.main(name="run")
    async def run_chain(context: restate.WorkflowContext, arguments: list[Any]) -> Any:
        value, step_count = arguments
        for _ in range(step_count):
            value = await run_step(context, value)
        return value

    @fan_out.main(name="run")
    async def run_fan_out(context: restate.WorkflowContext, arguments: list[int]) -> int:
        value, step_count = arguments
        futures = [run_step(context, value + offset) for offset in range(step_count)]
        return sum([await future for future in futures])

    return [chain, fan_out]


app = restate.app(
    [
        activities,
        *build_workflows(
            "dispatched", lambda context, value: context.service_call(dispatched_step, value)
        ),
        *build_workflows(
            "in_process", lambda context, value: context.run_typed("step", add_one, value=value)
        ),
    ]
)


@asynccontextmanager
async def open_system(
    variant: str, directory: Path, partition_count: int
) -> AsyncIterator[tuple[Runner, str]]:
    executable = find_executable(
        "restate-server",
        "npm's @restatedev/restate-server",
        "restate/node_modules/@restatedev/restate-server-*/bin",
    )
    ingress_port, admin_port, service_port = find_free_port(), find_free_port(), find_free_port()
    config_path = directory / "restate.toml"
    config_path.write_text(f"""
        base-dir = "{directory}"
        node-name = "bench"
        listen-mode = "tcp"
        bind-ip = "{LOOPBACK}"
        bind-port = {find_free_port()}
        advertised-host = "{LOOPBACK}"
        disable-telemetry = true
        disable-prometheus = true
        log-filter = "warn"
        default-num-partitions = {partition_count}
        ingress.bind-address = "{LOOPBACK}:{ingress_port}"
        admin.bind-address = "{LOOPBACK}:{admin_port}"
    """)
    command = [executable, "--config-file", str(config_path)]
    options = "--interface asginl --http 2 --no-ws --loop uvloop"
    address = f"--host {LOOPBACK} --port {service_port}"
    granian_arguments = [*options.split(), *address.split(), f"{__name__}:app"]
    with (
        ManagedProcess(command, directory / "restate.log") as server,
        start_python_module(directory, "granian", *granian_arguments) as granian,
    ):
        server.wait_until(lambda: accepts_connections(ingress_port), "Restate to listen")
        granian.wait_until(lambda: accepts_connections(service_port), "granian to listen")
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
        ) as session:

            async def post_json(port: int, path: str, body: object) -> Any:
                async with session.post(f"http://{LOOPBACK}:{port}/{path}", json=body) as response:
                    return await response.json()

            async def run_workflow(shape: Shape, value: Any, step_count: int) -> Any:
                path = f"{shape}_{variant}/{uuid.uuid4()}/run"
                return await post_json(ingress_port, path, [value, step_count])

            async def try_deploy_and_run() -> bool:
                with suppress(aiohttp.ClientError):
                    deployment = {"uri": f"http://{LOOPBACK}:{service_port}"}
                    await post_json(admin_port, "deployments", deployment)
                    return bool(await run_workflow("chain", 0, 1) == 1)
                return False

            await wait_until(try_deploy_and_run, "Restate to run a workflow")
            release = subprocess.check_output([executable, "--version"], text=True).strip()
            description = (
                f"{release} with fsync on and {partition_count} partition(s); "
                f"restate-sdk {version('restate-sdk')} under granian, with HTTP/2 and uvloop."
            )
            yield run_workflow, description
