"""Compares the SWF endpoint with moto's server through boto3, and measures idle long polls."""

import asyncio
import itertools
import json
import os
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from boto3 import Session
from botocore.config import Config

from benchmarks.harness.cluster import MODES, open_cluster
from benchmarks.harness.load import check_equal, measure_load
from benchmarks.harness.report import (
    Report,
    add_duration_option,
    add_selection_option,
    define_suite,
)
from benchmarks.harness.usage import UsageMonitor
from perdure.swf.endpoint import raise_open_file_limit
from tests.support.managed_process import (
    LOOPBACK,
    ManagedProcess,
    accepts_connections,
    find_free_port,
)
from tests.support.processes import Processes

STEP_COUNT = 5
CALLER_COUNT = 8
TYPE_ID = {"name": "chain", "version": "1"}
DOMAIN = "benchmark"
DUMMY_AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@dataclass
class Server:
    port: int
    pids: dict[str, list[int]]

    def monitor_usage(self) -> UsageMonitor:
        return UsageMonitor(lambda: self.pids)


@asynccontextmanager
async def open_server(system: str) -> AsyncIterator[Server]:
    port = find_free_port()
    if system == "moto":
        command = [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", str(port)]
        with (
            tempfile.TemporaryDirectory() as directory,
            ManagedProcess(command, Path(directory, "moto")) as process,
        ):
            process.wait_until(lambda: accepts_connections(port), "moto")
            yield Server(port, {"endpoint": [process.pid]})
    elif system == "embedded":
        with tempfile.TemporaryDirectory() as directory, Processes({}) as processes:
            process = processes.start("swf", "--port", port, "--db", Path(directory, "swf.db"))
            process.wait_for_log("is ready")
            yield Server(port, {"endpoint": [process.pid]})
    else:
        async with open_cluster(
            "benchmarks.apps.plain", decider_count=0, worker_count=0
        ) as cluster:
            process = cluster.processes.start("swf", "--port", port)
            process.wait_for_log("is ready")
            pids = {role: pids for role, pids in cluster.get_pids().items() if role != "client"}
            yield Server(port, {"endpoint": [process.pid], **pids})


def create_client(server: Server) -> Any:
    """Returns a boto3 client, after registering the domain and the types that `run_chain` uses."""
    client = Session().client(
        "swf",
        "us-east-1",
        endpoint_url=f"http://{LOOPBACK}:{server.port}",
        config=Config(proxies={}, max_pool_connections=CALLER_COUNT),
    )
    client.register_domain(name=DOMAIN, workflowExecutionRetentionPeriodInDays="1")
    client.register_workflow_type(
        domain=DOMAIN,
        **TYPE_ID,
        defaultTaskStartToCloseTimeout="300",
        defaultExecutionStartToCloseTimeout="300",
        defaultChildPolicy="TERMINATE",
    )
    timeouts = ("StartToClose", "Heartbeat", "ScheduleToStart", "ScheduleToClose")
    client.register_activity_type(
        domain=DOMAIN, **TYPE_ID, **{f"defaultTask{name}Timeout": "300" for name in timeouts}
    )
    return client


def run_chain(client: Any, value: int) -> None:
    """Starts a run, then acts as its decider and its activity worker, on a dedicated task list."""
    workflow_id = uuid.uuid4().hex
    task_list = {"name": workflow_id}
    poll_arguments = {"domain": DOMAIN, "taskList": task_list}
    run = client.start_workflow_execution(
        **poll_arguments, workflowId=workflow_id, workflowType=TYPE_ID, input=str(value)
    )
    for step in range(STEP_COUNT + 1):
        task = client.poll_for_decision_task(**poll_arguments)
        payload = task["events"][0]["workflowExecutionStartedEventAttributes"]["input"]
        for event in task["events"]:
            attributes = event.get("activityTaskCompletedEventAttributes", {})
            payload = attributes.get("result", payload)
        if step == STEP_COUNT:
            check_equal(payload, str(value + STEP_COUNT))
            send_decision(client, task, "CompleteWorkflowExecution", result=payload)
            break
        fields = {"activityId": str(step), "activityType": TYPE_ID, "taskList": task_list}
        send_decision(client, task, "ScheduleActivityTask", **fields, input=payload)
        task = client.poll_for_activity_task(**poll_arguments)
        result = str(int(task["input"]) + 1)
        client.respond_activity_task_completed(taskToken=task["taskToken"], result=result)
    execution = {"workflowId": workflow_id, "runId": run["runId"]}
    description = client.describe_workflow_execution(domain=DOMAIN, execution=execution)
    check_equal(description["executionInfo"]["closeStatus"], "COMPLETED")


def send_decision(client: Any, task: dict[str, Any], decision_type: str, **fields: object) -> None:
    attributes_key = f"{decision_type[0].lower()}{decision_type[1:]}DecisionAttributes"
    decision = {"decisionType": decision_type, attributes_key: fields}
    client.respond_decision_task_completed(taskToken=task["taskToken"], decisions=[decision])


async def measure_chains(
    server: Server, client: Any, caller_count: int, duration_s: float
) -> tuple[float, ...]:
    """Returns workflows per second, the median latency in ms, and server CPU ms per workflow."""
    loop, run_count = asyncio.get_running_loop(), 0
    with ThreadPoolExecutor(caller_count) as executor, server.monitor_usage() as usage:

        async def run_in_thread(value: int) -> None:
            nonlocal run_count
            await loop.run_in_executor(executor, run_chain, client, value)
            run_count += 1

        timing = await measure_load(run_in_thread, caller_count, duration_s)
    return timing.calls_per_s, timing.p50_ms, 1000 * sum(usage.cpu_s.values()) / run_count


@asynccontextmanager
async def open_idle_polls(server: Server, count: int) -> AsyncIterator[None]:
    """Keeps `count` long polls open, each on its own task list, which is the costliest case."""
    connected = asyncio.Barrier(count + 1)

    async def run_poller(index: int) -> None:
        body = json.dumps({"domain": DOMAIN, "taskList": {"name": f"idle-{index}"}}).encode()
        for poll_index in itertools.count():  # The endpoint closes each connection.
            reader, writer = await asyncio.open_connection(LOOPBACK, server.port)
            with closing(writer):
                if not poll_index:
                    await connected.wait()
                writer.write(
                    b"POST / HTTP/1.1\r\nHost: localhost\r\nX-Amz-Target: PollForActivityTask\r\n"
                    b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
                )
                check_equal((await reader.read()).rpartition(b"\n")[2], b'{"startedEventId":0}')

    async with asyncio.TaskGroup() as group:
        pollers = [group.create_task(run_poller(index)) for index in range(count)]
        await connected.wait()
        await asyncio.sleep(2)  # Lets the endpoint receive every poll.
        yield
        for poller in pollers:
            poller.cancel()


async def measure_idle(server: Server, client: Any, duration_s: float) -> tuple[float, ...]:
    """Returns idle server CPU in percent, endpoint MB, and then a workflow's median and CPU ms."""
    start_time_s = time.perf_counter()
    with server.monitor_usage() as usage:
        await asyncio.sleep(duration_s)
    cpu_percent = 100 * sum(usage.cpu_s.values()) / (time.perf_counter() - start_time_s)
    _, p50_ms, cpu_ms = await measure_chains(server, client, 1, duration_s)
    return cpu_percent, usage.peak_mb["endpoint"], p50_ms, cpu_ms


@define_suite
@add_selection_option("--systems", (*MODES, "moto"))
@click.option("--polls", "poll_count", type=click.IntRange(1), default=1_000, show_default=True)
@add_duration_option(10)
async def run_suite(report: Report, systems: list[str], poll_count: int, duration_s: float) -> None:
    """Compares the SWF endpoint with moto's server through boto3, and measures idle long polls."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(DUMMY_AWS_ENVIRONMENT)
    raise_open_file_limit()
    load_table = report.add_table(
        f"SWF through boto3: {STEP_COUNT} activities in sequence",
        *("system", "callers", "workflows/s", "p50 ms", "server CPU ms per run"),
    )
    idle_table = report.add_table(
        "Idle long polls",
        *("system", "polls", "server CPU %", "endpoint MB", "workflow p50 ms"),
        "server CPU ms per run",
    )
    report.notes.append("moto keeps its state in memory and does not hold polls open.")
    report.notes.append("All callers share one boto3 process, which limits workflows/s.")
    for system in systems:
        if system == "moto" and not find_spec("moto"):
            report.notes.append("moto is not installed, and was skipped.")
            continue
        with report.capture_failure(system):
            async with open_server(system) as server:
                client = create_client(server)
                for caller_count in (1, CALLER_COUNT):
                    cells = await measure_chains(server, client, caller_count, duration_s)
                    load_table.add_row(system, caller_count, *cells)
                if system != "moto":
                    idle_table.add_row(system, 0, *await measure_idle(server, client, duration_s))
                    async with open_idle_polls(server, poll_count):
                        cells = await measure_idle(server, client, duration_s)
                        idle_table.add_row(system, poll_count, *cells)
