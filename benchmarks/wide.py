"""Measures the cost of each feature and interface, relative to a chain of plain activities."""

import asyncio
import json
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

from benchmarks.apps import features, intercepted
from benchmarks.apps.features import STEP_COUNT, Counter, Line, Order
from benchmarks.harness import load
from benchmarks.harness.cluster import MODES, Engine, open_cluster, open_engine
from benchmarks.harness.interfaces import INTERFACES, PAGE_SIZE, Interface, run_python
from benchmarks.harness.load import CALLER_COUNT, check_equal, measure_load
from benchmarks.harness.report import (
    Report,
    Table,
    add_duration_option,
    add_selection_option,
    define_suite,
)
from benchmarks.systems.perdure import build_call
from perdure import Client, Graph, Handle

PAYLOAD_BYTES = {"payload-1KB": 1_000, "payload-30KB": 30_000, "payload-1MB": 1_000_000}
MAX_IN_FLIGHT_BYTES = 8_000_000


@dataclass(frozen=True)
class Case:
    call: load.Call
    caller_count: int = CALLER_COUNT
    steps_per_call: int = STEP_COUNT


def build_step_case(step_type: str, client: Client) -> Case:
    async def run_chain(value: int) -> None:
        check_equal(await client.run(features.step_chain, step_type, value), value + STEP_COUNT)

    return Case(run_chain)


def build_payload_case(size_bytes: int, client: Client) -> Case:
    async def run_chain(value: int) -> None:
        text = str(value).ljust(size_bytes, "x")
        result = await client.run(features.text_chain, text)
        check_equal(result, text[STEP_COUNT:] + text[:STEP_COUNT])

    return Case(run_chain, min(CALLER_COUNT, MAX_IN_FLIGHT_BYTES // size_bytes))


def build_pydantic_case(client: Client) -> Case:
    price = Decimal("2.50")
    lines = [Line(product=f"pen-{index}", quantity=index, price=price) for index in range(5)]
    build_order = partial(Order, id=uuid.uuid4(), placed=datetime.now(UTC), lines=lines)

    async def run_chain(value: int) -> None:
        result = await client.run(features.model_chain, build_order(revision=value))
        check_equal(result, build_order(revision=value + STEP_COUNT))

    return Case(run_chain)


def build_graph_case(client: Client) -> Case:
    tasks = [
        {
            "taskId": str(index),
            "taskType": {"type": "node", "version": "1", "isIdempotent": True},
            "childrenTaskIds": [str(index + 1)] if index + 1 < STEP_COUNT else [],
        }
        for index in range(STEP_COUNT)
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "graph.json")
        path.write_text(json.dumps({"rootTaskId": "0", "tasks": tasks}))
        graph = Graph.load(path)

    async def run_graph(_sequence_number: int) -> None:
        results = await client.run(graph)
        check_equal(results, {str(index): min(index, 1) for index in range(STEP_COUNT)})

    return Case(run_graph)


def build_context_case(client: Client) -> Case:
    run_chain = build_step_case("context", client).call

    async def run_with_context(value: int) -> None:
        with features.increment.set(1):
            await run_chain(value)

    return Case(run_with_context)


def build_task_case(client: Client) -> Case:
    async def run_task(value: int) -> None:
        check_equal(await client.run(features.step, value), value + 1)

    return Case(run_task, steps_per_call=1)


def build_message_case(message_type: str, client: Client) -> Case:
    """Each call sends a message with a new id to a Counter, which the first call starts."""
    handles: dict[int, Handle[None]] = {}

    async def send_message(value: int) -> None:
        index, message_id = value % CALLER_COUNT, uuid.uuid4().hex
        if index not in handles:
            handles[index] = await client.start(Counter)
        handle, update = handles[index], Counter.add_one
        match message_type:
            case "signal-id":
                await handle.signal(Counter.increment, id=message_id)
                return
            case "update-id":
                result = await handle.update(update, value, id=message_id)
            case "start-update":
                result = await (await handle.start_update(update, value, id=message_id)).result()
            case _:
                handle = await client.start(Counter, update=update, update_args=[value])
                result = await handle.get_start_update_result()
        check_equal(result, value + 1)

    return Case(send_message, steps_per_call=1)


MESSAGE_TYPES = ("signal-id", "update-id", "start-update", "update-with-start")
FEATURES: dict[str, Callable[[Client], Case]] = {
    **{step_type: partial(build_step_case, step_type) for step_type in features.STEP_TYPES},
    **{name: partial(build_payload_case, size) for name, size in PAYLOAD_BYTES.items()},
    "pydantic": build_pydantic_case,
    "graph": build_graph_case,
    "task": build_task_case,
    **{name: partial(build_message_case, name) for name in MESSAGE_TYPES},
    "context": build_context_case,
}
INTERCEPTED_FEATURES: dict[str, Callable[[Client], Case]] = {
    "intercepted": lambda client: Case(build_call(client)),
    "intercepted-sync": FEATURES["sync-activity"],
    "intercepted-subprocess": FEATURES["subprocess-activity"],
}


@asynccontextmanager
async def open_counters(client: Client, count: int) -> AsyncIterator[list[str]]:
    """Starts `count` Counter workflows, yields their ids, and then terminates them."""
    handles = await asyncio.gather(*(client.start(Counter) for _ in range(count)))
    yield [handle.id for handle in handles]
    await asyncio.gather(*(handle.terminate() for handle in handles))


@asynccontextmanager
async def open_run_case(_client: Client, interface: Interface) -> AsyncIterator[Case]:
    async def run_chain(value: int) -> None:
        check_equal(await interface.run_chain(value), value + STEP_COUNT)

    yield Case(run_chain, interface.caller_count)


@asynccontextmanager
async def open_signal_case(client: Client, interface: Interface) -> AsyncIterator[Case]:
    """A call ends when its signal is stored. On exit, checks that every signal was handled."""
    async with open_counters(client, interface.caller_count) as workflow_ids:
        sent_counts = dict.fromkeys(workflow_ids, 0)

        async def send_signal(sequence_number: int) -> None:
            workflow_id = workflow_ids[sequence_number % len(workflow_ids)]
            await interface.send_signal(workflow_id)
            sent_counts[workflow_id] += 1

        yield Case(send_signal, interface.caller_count, steps_per_call=1)
        counts = {id_: await client.handle(id_).query(Counter.get_sum, 0) for id_ in workflow_ids}
        check_equal(counts, sent_counts)


@asynccontextmanager
async def open_request_case(
    request_type: str, client: Client, interface: Interface
) -> AsyncIterator[Case]:
    is_update = request_type == "update"
    send, increment = (interface.send_update, 1) if is_update else (interface.send_query, 0)
    async with open_counters(client, interface.caller_count) as workflow_ids:

        async def send_request(value: int) -> None:
            workflow_id = workflow_ids[value % len(workflow_ids)]
            check_equal(await send(workflow_id, value), value + increment)

        yield Case(send_request, interface.caller_count, steps_per_call=1)


@asynccontextmanager
async def open_history_case(client: Client, interface: Interface) -> AsyncIterator[Case]:
    handle = await client.start(features.chain, 0, STEP_COUNT)
    await handle.result()
    event_count = (await handle.describe()).event_count

    async def get_history(_sequence_number: int) -> None:
        check_equal(len(await interface.get_history(handle.id)), event_count)

    yield Case(get_history, interface.caller_count, steps_per_call=1)


@asynccontextmanager
async def open_list_case(client: Client, interface: Interface) -> AsyncIterator[Case]:
    await load.run_calls(build_call(client), PAGE_SIZE, iter(range(PAGE_SIZE)))

    async def list_runs(_sequence_number: int) -> None:
        check_equal(len(await interface.list_runs()), PAGE_SIZE)

    yield Case(list_runs, interface.caller_count, steps_per_call=1)


OPERATIONS: dict[str, Callable[[Client, Interface], AbstractAsyncContextManager[Case]]] = {
    "run": open_run_case,
    "signal": open_signal_case,
    "query": partial(open_request_case, "query"),
    "update": partial(open_request_case, "update"),
    "history": open_history_case,
    "list": open_list_case,
}
CASES = [*FEATURES, *INTERCEPTED_FEATURES, *OPERATIONS, "start-up", "prefetch"]


class CostTable:
    """A table of cases. The first case measured is the baseline for the others."""

    def __init__(self, report: Report, mode: str, duration_s: float) -> None:
        columns = ("callers", "calls/s", "p50 ms", "p99 ms", "cost", "one caller: p50 ms", "delay")
        self._table = report.add_table(f"Features, {mode}", "case", *columns)
        self._duration_s = duration_s
        self._baseline: tuple[load.Timing, load.Timing] | None = None

    async def measure_case(self, name: str, case: Case) -> None:
        serial = concurrent = await measure_load(case.call, 1, self._duration_s / 2)
        if case.caller_count > 1:
            concurrent = await measure_load(case.call, case.caller_count, self._duration_s)
        self._baseline = self._baseline or (serial, concurrent)
        baseline_serial, baseline_concurrent = self._baseline
        step_ratio = STEP_COUNT / case.steps_per_call
        slowdown = baseline_concurrent.calls_per_s / concurrent.calls_per_s
        cost = step_ratio * slowdown if case.caller_count > 1 else None
        delay = step_ratio * serial.p50_ms / baseline_serial.p50_ms
        cells = concurrent.calls_per_s, concurrent.p50_ms, concurrent.p99_ms, cost
        self._table.add_row(name, case.caller_count, *cells, serial.p50_ms, delay)


async def measure_startup(table: Table, mode: str, engine: Engine, duration_s: float) -> None:
    workflow_ids: list[str] = []

    async def run_interpreter(_sequence_number: int) -> None:
        check_equal(await run_python(engine, "-c", "print()"), "\n")

    async def show_help(_sequence_number: int) -> None:
        check_equal("coordinator" in await run_python(engine, "-m", "perdure", "--help"), True)

    async def start_chain(_sequence_number: int) -> None:
        workflow_ids.append(workflow_id := uuid.uuid4().hex)
        arguments = ("start", "chain", 0, STEP_COUNT, "--id", workflow_id)
        await run_python(engine, "-m", "perdure", *arguments)

    calls = {
        "python -c": run_interpreter,
        "perdure --help": show_help,
        "perdure start": start_chain,
    }
    for command_line, call in calls.items():
        timing = await measure_load(call, 1, duration_s)
        table.add_row(f"`{command_line}`", mode, timing.p50_ms, timing.p99_ms)
    check_equal({await engine.client.handle(id_).result() for id_ in workflow_ids}, {STEP_COUNT})


async def measure_prefetch(report: Report) -> None:
    """After no-op tasks, one worker must not retain slow tasks of that type while another idles."""
    app, arguments = features.__name__, ("--concurrency", 10)
    async with open_cluster(app, worker_count=2, worker_arguments=arguments) as cluster:

        async def run_sleep_tasks(count: int, duration_s: int) -> None:
            check_equal(await cluster.client.run(features.sleep_fan_out, count, duration_s), count)

        await run_sleep_tasks(5000, 0)
        title = "100 one-second tasks on two workers of 10 slots, after 5,000 no-op tasks"
        table = report.add_table(title, "seconds", "lower bound")
        table.add_row(await load.measure_duration_s(run_sleep_tasks(100, 1)), 5)


@define_suite
@add_selection_option("--modes", MODES)
@add_selection_option("--cases", CASES)
@add_selection_option("--interfaces", INTERFACES)
@add_duration_option(0.6)
async def run_suite(
    report: Report, modes: list[str], cases: list[str], interfaces: list[str], duration_s: float
) -> None:
    """Measures the cost of each feature and interface, relative to plain activities."""
    report.notes.append(
        f"A run has {STEP_COUNT} steps; a signal, query, update or read counts as one. Cost is the "
        "time per step under load, and delay is the time per step with one caller, each relative "
        f"to the plain case. `list` reads {PAGE_SIZE} runs, and `history` reads one plain run."
    )
    startup_table = Table("Command start-up", ("command", "engine", "p50 ms", "p99 ms"))
    operations = [name for name in cases if name in OPERATIONS]
    for mode in modes if cases != ["prefetch"] else ():
        async with open_engine(mode, features.__name__) as engine:
            client, cost_table = engine.client, CostTable(report, mode, duration_s)
            baseline = Case(build_call(client))
            await measure_load(baseline.call, CALLER_COUNT, duration_s)  # Warm-up.
            await cost_table.measure_case("plain", baseline)
            for name in (name for name in cases if name in FEATURES):
                with report.capture_failure(f"{mode}: {name}"):
                    await cost_table.measure_case(name, FEATURES[name](client))
            for interface_name in interfaces if operations else ():
                with report.capture_failure(f"{mode}: {interface_name}"):
                    async with INTERFACES[interface_name](engine) as interface:
                        for name in operations:
                            async with OPERATIONS[name](client, interface) as case:
                                if interface.is_blocking:
                                    case = replace(case, call=load.BlockingCall(case.call))
                                await cost_table.measure_case(f"{name} ({interface_name})", case)
            if "start-up" in cases:
                with report.capture_failure(f"{mode}: start-up"):
                    await measure_startup(startup_table, mode, engine, duration_s)
        if intercepted_cases := [name for name in cases if name in INTERCEPTED_FEATURES]:
            async with open_engine(mode, intercepted.__name__) as engine:
                await measure_load(build_call(engine.client), CALLER_COUNT, duration_s)  # Warm-up.
                for name in intercepted_cases:
                    with report.capture_failure(f"{mode}: {name}"):
                        case = INTERCEPTED_FEATURES[name](engine.client)
                        await cost_table.measure_case(name, case)
    report.tables.append(startup_table)
    if "prefetch" in cases and "services" in modes:
        with report.capture_failure("prefetch"):
            await measure_prefetch(report)
