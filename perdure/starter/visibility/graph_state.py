"""Derives the state of each task in a graph's run from the run's history."""

from collections import Counter
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from perdure.shared.errors import GraphError
from perdure.shared.graphs import payloads
from perdure.shared.graphs.tasks import Frontier, compute_stages
from perdure.shared.payloads.codec import decode, encode, to_plain
from perdure.shared.payloads.failures import summarize_failure
from perdure.shared.payloads.graph_values import TaskResult
from perdure.shared.payloads.payload_processor import GRAPH_WORKFLOW_NAME
from perdure.shared.protocol import events
from perdure.shared.protocol.value_types import OPEN_STATUSES, Status
from perdure.starter.records import Description, PendingActivity

type GraphTaskState = Literal[
    "waiting",  # a parent is not done
    "queued",
    "delayed",
    "retrying",
    "limited",
    "running",
    "deferred",  # waits for completion by task token
    "sub_run",  # the activity is done, but the workflow that its result named is open
    "completed",
    "failed",
    "cancelled",
    "skipped",  # the run closed before the task was scheduled
]

FINAL_STATES = frozenset({"completed", "failed", "cancelled", "skipped"})


class TaskState(Struct):
    id: str
    parents: list[str]
    stage: int  # the length of the longest path from a root
    activity: str | None  # None for a container
    version: str = ""
    state: GraphTaskState = "waiting"
    worker: str | None = None
    attempts: int = 0
    progress: float | None = None
    started: datetime | None = None
    closed: datetime | None = None
    result: Any = None  # the activity's return value
    message: str = ""  # from its `TaskResult` or its latest failure
    sub_run: str | None = None
    event_id: int = 0  # of its `ActivityTaskScheduled`

    def to_json(self) -> dict[str, Any]:
        result = None if self.result is None else to_plain(encode(self.result))
        return {**msgspec.to_builtins(replace(self, result=None)), "result": result}


class GraphRun(Struct):
    id: str
    status: Status
    done: int  # completed or failed tasks; `done`, `total` and `counts` exclude containers
    total: int
    counts: dict[str, int]  # by state
    tasks: dict[str, TaskState]  # in topological order

    def to_json(self) -> dict[str, Any]:
        tasks = {task.id: task.to_json() for task in self.tasks.values()}
        return {**msgspec.to_builtins(replace(self, tasks={})), "tasks": tasks}


class RunSource(Protocol):
    """The methods of `Handle` that `GraphReader` needs."""

    async def describe(self) -> Description: ...
    def history_pages(self, after: int, limit: int) -> AsyncIterator[list[events.AnyEvent]]: ...


class GraphReader:
    """Each `read` fetches only the events that were recorded since the previous one."""

    def __init__(self, handle: RunSource) -> None:
        self._handle = handle
        self._workflow_id = self._run_id = ""
        self._last_event_id = 0

    async def read(self) -> GraphRun:
        run = await self._handle.describe()
        if run.type != GRAPH_WORKFLOW_NAME:
            raise GraphError(f"workflow {run.id!r} is a run of {run.type}, not of a graph")
        if run.run_id != self._run_id:
            self._workflow_id, self._run_id, self._last_event_id = run.id, run.run_id, 0
        unread_count = max(0, run.event_count - self._last_event_id)
        async for page in self._handle.history_pages(self._last_event_id, unread_count):
            for event in page:
                if event.id > self._last_event_id:  # a concurrent read may have applied it
                    self._apply_event(event)
                    self._last_event_id = event.id
        pending = {activity.id: activity for activity in run.activities}
        is_open = run.status in OPEN_STATUSES
        tasks = {
            task.id: self._merge_live_state(task, pending.get(task.id), is_open)
            for task in self._tasks.values()
        }
        counts = Counter[str](task.state for task in tasks.values() if task.activity is not None)
        done = counts["completed"] + counts["failed"]
        return GraphRun(run.id, run.status, done, counts.total(), dict(counts), tasks)

    def _merge_live_state(
        self, task: TaskState, pending: PendingActivity | None, is_open: bool
    ) -> TaskState:
        if task.state in FINAL_STATES:
            return task
        task = replace(task)
        if task.id in self._frontier.done:
            task.state = "completed"
        elif not is_open:
            task.state = "skipped" if task.state == "waiting" else "cancelled"
        elif pending is not None:
            task.state, task.progress = pending.state, pending.progress
            task.worker, task.started = pending.worker, pending.started
            task.attempts = pending.attempt - (pending.state not in ("running", "deferred"))
            if pending.served is False:
                task.message = f"no worker serves this activity on queue {pending.queue}"
            elif pending.last_failure is not None:
                task.message = summarize_failure(pending.last_failure)
        return task

    def _apply_event(self, event: events.Event) -> None:
        match event:
            case events.WorkflowExecutionStarted():
                self._load_graph(event)
            case events.ActivityTaskScheduled():
                task = self._scheduled_tasks[event.id] = self._tasks[event.activity_id]
                task.state, task.event_id = "queued", event.id
            case events.ScheduleActivityTaskFailed():
                task = self._tasks[event.activity_id]
                task.state, task.message = "failed", event.cause
            case events.ActivityTaskStarted():
                task = self._scheduled_tasks[event.scheduled_event_id]
                task.state, task.attempts = "running", 1
                task.worker, task.started = event.identity, event.time
            case events.ActivityTaskClosed():
                self._close_activity(self._scheduled_tasks.pop(event.scheduled_event_id), event)
            case events.AwaitExternalWorkflowExecutionInitiated():
                self._sub_run_ids[event.id] = event.workflow_id
            case events.ChildClosedEvent():
                sub_run = self._sub_run_ids.pop(event.initiated_event_id)
                for task in self._tasks_by_sub_run.pop(sub_run, []):
                    self._finish_task(task, event)
            case events.AwaitExternalWorkflowExecutionFailed():
                for task in self._tasks_by_sub_run.pop(event.workflow_id, []):
                    task.state, task.message = "failed", f"its sub-run is unknown ({event.cause})"

    def _load_graph(self, started: events.WorkflowExecutionStarted) -> None:
        graph = payloads.decode_run_input(started.input)
        self._frontier = Frontier(graph)
        self._scheduled_tasks: dict[int, TaskState] = {}  # by scheduled event id
        self._sub_run_ids: dict[int, str] = {}  # by initiated event id
        self._tasks_by_sub_run: dict[str, list[TaskState]] = {}
        self._tasks: dict[str, TaskState] = {}
        for task_id, stage in compute_stages(graph).items():
            task = graph[task_id]
            name, version = (task.type.name, task.type.version) if task.type else (None, "")
            self._tasks[task_id] = TaskState(task_id, task.parents, stage, name, version)

    def _close_activity(self, task: TaskState, event: events.ActivityTaskClosed) -> None:
        task.closed = event.time
        if retry_summary := getattr(event, "retried", None):
            task.attempts = retry_summary.attempts
            task.worker = retry_summary.identity or task.worker
        match event:
            case events.ActivityTaskCompleted():
                result = payloads.decode_task_result(event.result or "null")
                task.result = decode(event.result)
                task.message, task.sub_run = result.message, result.sub_run
                if result.status == "FAILED_STOP" or result.sub_run == self._workflow_id:
                    task.state = "failed"
                elif result.sub_run is None:
                    self._finish_task(task, event)
                else:
                    task.state, task.closed = "sub_run", None
                    self._tasks_by_sub_run.setdefault(result.sub_run, []).append(task)
            case events.ActivityTaskFailed():
                task.state, task.message = "failed", summarize_failure(event.failure)
            case events.ActivityTaskTimedOut():
                task.state, task.message = "failed", f"timed out ({event.timeout_type})"
            case _:
                task.state = "cancelled"

    def _finish_task(self, task: TaskState, event: events.Event) -> None:
        is_failed = isinstance(task.result, TaskResult) and task.result.status != "SUCCESS"
        task.state, task.closed = "failed" if is_failed else "completed", event.time
        self._frontier.mark_done(task.id)
