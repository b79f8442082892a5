"""The workloads that every system runs. Each step adds 1 to an integer or a document's counter."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.harness.load import CALLER_COUNT, Call, check_equal

type Shape = Literal["chain", "fan_out"]
# Runs one workflow. The arguments are its shape, its initial value and its step count.
type Runner = Callable[[Shape, Any, int], Awaitable[Any]]

DOCUMENT_ROW_COUNT = 450
SLOW_FSYNC_MS = 2


def build_document(counter: int) -> dict[str, Any]:
    """Returns about 45 KB of JSON. Each `counter` gives other rows, so no two runs share any."""
    first_id = counter * DOCUMENT_ROW_COUNT
    rows = [
        {
            "id": row_id,
            "name": f"customer {row_id}",
            "amount": row_id * 7919 % 100_000 / 100,
            "active": row_id % 3 > 0,
            "tags": ["retail", "europe"],
        }
        for row_id in range(first_id, first_id + DOCUMENT_ROW_COUNT)
    ]
    return {"counter": counter, "rows": rows}


def increment_value(value: Any) -> Any:
    """The body of a peer's step."""
    return value + 1 if isinstance(value, int) else value | {"counter": value["counter"] + 1}


@dataclass(frozen=True)
class Workload:
    title: str
    shape: Shape
    step_count: int
    caller_count: int = 1
    has_document: bool = False
    fsync_delay_ms: int = 0  # added to every fsync of every process of the system

    def build_call(self, runner: Runner) -> Call:
        """Returns a call that runs this workload with `runner` and checks the result.

        A chain passes each step's result to the next step. A fan-out runs one step for each of
        `step_count` consecutive integers, and sums the results.
        """
        step_count = self.step_count

        async def run_with_integer(value: int) -> None:
            fan_out_sum = step_count * value + step_count * (step_count + 1) // 2
            expected = value + step_count if self.shape == "chain" else fan_out_sum
            check_equal(await runner(self.shape, value, step_count), expected)

        async def run_with_document(counter: int) -> None:
            document = build_document(counter)
            expected = document | {"counter": counter + step_count}
            check_equal(await runner(self.shape, document, step_count), expected)

        return run_with_document if self.has_document else run_with_integer


WORKLOADS = {
    "throughput": Workload(
        f"Five sequential activities, {CALLER_COUNT} callers", "chain", 5, CALLER_COUNT
    ),
    "latency": Workload("Five sequential activities, one caller", "chain", 5),
    "fan-out": Workload("Fan-out of 1,000", "fan_out", 1000),
    "chain": Workload("Chain of 500", "chain", 500),
    "documents": Workload("Five steps on 45 KB, 20 callers", "chain", 5, 20, has_document=True),
    # A system that has standalone tasks runs a chain of one step as a task.
    "tasks": Workload(f"One task, {CALLER_COUNT} callers", "chain", 1, CALLER_COUNT),
    "slow-disk-latency": Workload(
        f"One caller, {SLOW_FSYNC_MS} ms fsync", "chain", 5, fsync_delay_ms=SLOW_FSYNC_MS
    ),
    "slow-disk-chain": Workload(
        f"Chain of 500, {SLOW_FSYNC_MS} ms fsync", "chain", 500, fsync_delay_ms=SLOW_FSYNC_MS
    ),
}
