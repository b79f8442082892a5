"""The built-in workflow that runs a graph. A task's id is its activity's id in the history.

One coroutine handles all results, so a task needs no coroutine, future or scan of its own.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from perdure.decider.replay.activities import build_activity_failure
from perdure.decider.replay.execution import get_current_execution
from perdure.decider.replay.pending_decisions import PendingDecision
from perdure.shared.definitions import WorkflowDefinition
from perdure.shared.definitions.app import App
from perdure.shared.errors import GraphError, PayloadError, TaskFailed
from perdure.shared.graphs import payloads
from perdure.shared.graphs.options import apply_json_options
from perdure.shared.graphs.tasks import DELAY, PRIORITY, Frontier, Task, TaskType
from perdure.shared.payloads.payload_processor import GRAPH_WORKFLOW_NAME
from perdure.shared.payloads.signature import Arguments, Signature
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol import events as e
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES, MAX_OPEN_TASKS
from perdure.shared.protocol.value_types import ActivitySpec, RunSpec

type ActivitySpecs = Mapping[tuple[str, str], ActivitySpec]

# Beyond either of the first two limits, ready tasks stay queued, so the run's limits still hold.
MAX_PENDING_TASKS = MAX_OPEN_TASKS * 4 // 5
MAX_PENDING_BYTES = MAX_MESSAGE_BYTES // 8
MAX_INPUT_BYTES = MAX_MESSAGE_BYTES // 2


class GraphSignature(Signature):
    """Passes user values through without decoding them: see `payloads`."""

    def decode_arguments(self, payload: str | None, external: bool = False, **_: Any) -> Arguments:
        get_current_execution().work += len(payload or "") // 100  # extends the watchdog's timeout
        try:
            return (payloads.decode_run_input(payload),), {}
        except GraphError as error:
            raise PayloadError(str(error)) from None

    def encode_result(self, value: Any, tolerance: object = None) -> str:
        get_current_execution().work += len(value)
        return payloads.encode_run_result(value)


def build_graph_workflow(app: App) -> WorkflowDefinition:
    """Returns the workflow that runs graphs. `app`'s activities supply tasks' default options."""
    defaults = {key: activity.spec for key, activity in app.activities.items()}

    async def run_graph(graph: Any) -> Any:
        return await GraphRunner(graph, defaults).run()

    signature = GraphSignature(GRAPH_WORKFLOW_NAME, run_graph)
    return WorkflowDefinition(RunSpec(GRAPH_WORKFLOW_NAME), signature, run_graph)


class GraphRunner:
    def __init__(self, tasks: dict[str, Task], defaults: ActivitySpecs) -> None:
        self._resolved: deque[tuple[Task, e.Event]] = deque()
        self._has_results = asyncio.Event()
        self._execution = get_current_execution()
        self._defaults = defaults
        self._frontier = Frontier(tasks)
        self._specs: dict[TaskType, ActivitySpec] = {}
        self._results: dict[str, str] = {}
        self._pending: dict[str, PendingDecision] = {}  # an activity or a sub-run, by task id
        self._pending_bytes = 0

    async def run(self) -> dict[str, str]:
        self._start_ready_tasks()
        while self._pending:
            try:
                await self._has_results.wait()
            except asyncio.CancelledError:
                await self._cancel_activities()
                raise
            self._has_results.clear()
            # All results are handled first, so that no task starts in a batch that fails the run.
            while self._resolved:
                self._handle_result(*self._resolved.popleft())
            self._start_ready_tasks()
        return self._results

    def _start_ready_tasks(self) -> None:
        ready = self._frontier.ready
        while (
            ready
            and len(self._pending) < MAX_PENDING_TASKS
            and self._pending_bytes < MAX_PENDING_BYTES
        ):
            task = ready.popleft()
            payload = payloads.encode_task_input(task, self._results)
            if len(payload) > MAX_INPUT_BYTES:
                _fail_run(task, f"its parents' results are over {MAX_INPUT_BYTES:,} bytes in all")
            self._execution.buffer.check_size(payload, f"the input of task {task.id!r}")
            spec = self._build_spec(task)
            self._add_decision(task, d.ScheduleActivityTask(task.id, spec, payload))

    def _add_decision(self, task: Task, decision: d.AnyDecision) -> None:
        pending = PendingDecision(decision, partial(self._enqueue_result, task))
        self._pending[task.id] = pending
        self._pending_bytes += len(getattr(decision, "input", ""))
        self._execution.buffer.add(pending)

    def _enqueue_result(self, task: Task, event: e.Event) -> None:
        self._resolved.append((task, event))
        self._has_results.set()

    def _build_spec(self, task: Task) -> ActivitySpec:
        task_type = task.type
        assert task_type is not None
        if (spec := self._specs.get(task_type)) is None:
            spec = self._defaults.get((task_type.name, task_type.version))
            spec = spec or ActivitySpec(task_type.name, task_type.version)
            spec = replace(
                spec,
                idempotent=spec.idempotent and task_type.idempotent,
                priority=spec.priority or self._execution.started_event.workflow.priority,
            )
            spec = self._specs[task_type] = apply_json_options(spec, task_type.options)
        if task_type.mode == PRIORITY:
            return replace(spec, priority=-task.submit_value)  # Nirmata runs the lowest first
        if task_type.mode == DELAY:
            return replace(spec, delay_ms=max(0, task.submit_value - self._execution.now_ms))
        return spec

    def _handle_result(self, task: Task, event: e.Event) -> None:
        decision = self._pending.pop(task.id).decision
        self._pending_bytes -= len(getattr(decision, "input", ""))
        if isinstance(decision, d.AwaitExternalWorkflowExecution):
            if isinstance(event, e.ExternalFailureEvent):
                _fail_run(task, f"its sub-run {decision.workflow_id!r} is unknown ({event.cause})")
        elif isinstance(event, e.ActivityTaskCompleted):
            result = self._results[task.id] = event.result or "null"
            task_result = payloads.decode_task_result(result)
            if task_result.status == "FAILED_STOP":
                _fail_run(task, task_result.message or task_result.status)
            if task_result.sub_run == self._execution.workflow_id:
                _fail_run(task, "its sub-run is the graph's own run, which would wait for ever")
            if task_result.sub_run is not None:
                self._add_decision(task, d.AwaitExternalWorkflowExecution(task_result.sub_run))
                return
        else:
            assert task.type is not None
            cause = build_activity_failure(task.type.name, event)
            _fail_run(task, str(cause) or type(cause).__name__, cause)
        self._frontier.mark_done(task.id)

    async def _cancel_activities(self) -> None:
        """Waits for running attempts to end, so that a parent's cleanup cannot precede that."""
        cancelled = []
        for task_id, pending in self._pending.items():
            if not pending.result_event and isinstance(pending.decision, d.ScheduleActivityTask):
                self._execution.buffer.add(PendingDecision(d.RequestCancelActivityTask(task_id)))
                cancelled.append(pending)
        for pending in cancelled:
            await pending.wait_ignoring_cancel()


def _fail_run(task: Task, reason: str, cause: BaseException | None = None) -> NoReturn:
    raise TaskFailed(task.id, reason) from cause
