"""Plans a retry or a fork: which prefix of the history to copy, and whether that is safe."""

import re
import secrets
from collections.abc import Iterator

from perdure.shared.errors import RepairRefused, TaskFailed
from perdure.shared.payloads.comparison import compute_input_digest
from perdure.shared.payloads.failures import decode_failure
from perdure.shared.payloads.payload_processor import CODEC_PREFIX
from perdure.shared.protocol import events, forks
from perdure.shared.protocol.events import ActivityTaskCompleted, AnyEvent
from perdure.shared.protocol.id_conflicts import SCHEDULE_ID_PREFIX
from perdure.shared.protocol.limits import check_workflow_id
from perdure.shared.protocol.requests import Fork
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import FailureInfo, RunRef, Status
from perdure.starter.rpc.session import Session

RETRYABLE_STATUSES = (Status.FAILED, Status.TERMINATED, Status.TIMED_OUT, Status.CANCELLED)

_TIMEOUT_KEY = ("TimeoutError", "")
# The start of the message of a `ChildError` that an `ExternalFailureEvent` causes.
_REQUEST_FAILURE = re.compile(r"workflow (.*?) (?:did not get signal|could not be) ", re.DOTALL)
_CALL_TYPES = (events.ActivityTaskScheduled, events.StartChildWorkflowExecutionInitiated)
_FAILED_STEP_TYPES = (
    events.ActivityTaskFailed,
    events.ActivityTaskTimedOut,
    events.ChildWorkflowExecutionFailed,
    events.ChildWorkflowExecutionTerminated,
    events.ChildWorkflowExecutionTimedOut,
    events.ChildWorkflowExecutionCanceled,
)


def reject_if_schedule(workflow_id: str, participle: str) -> None:
    """A copy would be a second schedule, and a paused one would still be listed as active."""
    if workflow_id.startswith(SCHEDULE_ID_PREFIX):
        raise RepairRefused(
            f"workflow {workflow_id!r} belongs to a schedule, so it cannot be {participle}; use "
            "the schedule's operations: `perdure schedule pause`, `trigger`, `backfill` or "
            "`create`, `client.schedules`, /api/schedules or the console's Schedules page"
        )


async def plan_fork(session: Session, run: Run, event_id: int, id: str | None, force: bool) -> Fork:
    if not 1 <= event_id <= run.last_event_id:
        raise ValueError(f"event_id must be from 1 to {run.last_event_id}, got {event_id}")
    history = await _read_history(session, run)
    boundary_id = forks.find_fork_boundary(history, event_id)
    if not force:
        _reject_if_unsafe(run, _iter_risks(history, boundary_id, is_retry=False))
    request_id = session.generate_id()
    fork_id = f"{run.workflow_id[:900]}-fork-{request_id[:8]}" if id is None else id
    if check_workflow_id(fork_id) == run.workflow_id:
        raise RepairRefused(f"a fork's id must differ from {fork_id!r}; retry keeps the id")
    reject_if_schedule(fork_id, "the id of a fork")
    return Fork(request_id, fork_id, RunRef(run.workflow_id, run.run_id), boundary_id)


async def plan_retry(session: Session, run: Run, force: bool) -> list[Fork]:
    """Returns forks for the children that failed `run` or closed with it, then one for `run`."""
    if run.status not in RETRYABLE_STATUSES:
        raise RepairRefused(f"workflow {run.workflow_id!r} is {run.status}, so nothing to retry")
    history = await _read_history(session, run)
    boundary_id = forks.find_fork_boundary(history, _find_cause_event_id(history) - 1)
    if not force:
        _reject_if_unsafe(run, _iter_risks(history, boundary_id, is_retry=True))
    child_forks: list[Fork] = []
    pending = forks.find_pending_operations(history[:boundary_id])
    for key, initiated in pending.external_requests.items():
        if isinstance(initiated, events.StartChildWorkflowExecutionInitiated):
            child = await session.run_repository.find_run(initiated.workflow_id)
            is_own = child and child.start_request_id == f"{pending.scheduling_run_ids[key]}.{key}"
            if child and is_own and child.status in RETRYABLE_STATUSES:
                child_forks += await plan_retry(session, child, force)
    source = RunRef(run.workflow_id, run.run_id)
    fork = Fork(session.generate_id(), run.workflow_id, source, boundary_id)
    calls = [event for event in history[boundary_id:] if isinstance(event, _CALL_TYPES)]
    if calls and not session.payload_processor.is_passthrough:
        fork.digest_key = secret = f'"{secrets.token_hex(16)}"'  # A payload is JSON.
        fork.input_digests = {call.id: compute_input_digest(secret, call.input) for call in calls}
    return [*child_forks, fork]


async def _read_history(session: Session, run: Run) -> list[AnyEvent]:
    reject_if_schedule(run.workflow_id, "forked or retried")
    if run.workflow.domain is not None:
        raise RepairRefused(f"SWF workflow {run.workflow_id!r} cannot be forked or retried")
    if await session.reader.get_run(run.workflow_id, run.run_id) is None:
        raise RepairRefused(f"workflow {run.workflow_id!r} is archived, so it is read-only")
    return [event async for page in session.iter_decoded_pages(run) for event in page]


def _find_cause_event_id(history: list[AnyEvent]) -> int:
    """Returns the id of the event that led to the run's close."""
    closing_event = history[-1]
    if isinstance(closing_event, events.WorkflowExecutionCanceled):
        request_type = events.WorkflowExecutionCancelRequested
        return next((event for event in history if type(event) is request_type), closing_event).id
    if not isinstance(closing_event, events.WorkflowExecutionFailed):
        return closing_event.id
    if isinstance(error := decode_failure(closing_event.failure), TaskFailed):
        return _find_task_close_id(history, error.task_id)
    latest_ids = {key: event.id for event in history if (key := _get_step_key(event))}
    failure_keys = _iter_failure_keys(closing_event.failure)
    if cause_ids := [latest_ids[key] for key in failure_keys if key in latest_ids]:
        return min(cause_ids)
    # The failure matches no step. The last failed step is the cause, unless an activity
    # completed after it.
    for event in reversed(history):
        if isinstance(event, (*_FAILED_STEP_TYPES, ActivityTaskCompleted)):
            return event.id if isinstance(event, _FAILED_STEP_TYPES) else closing_event.id
    return closing_event.id


def _find_task_close_id(history: list[AnyEvent], task_id: str) -> int:
    """A graph task can fail the run by returning `FAILED_STOP`, so it is found by `task_id`."""
    task_key = 0
    for event in history:
        if type(event) is events.ActivityTaskScheduled and event.activity_id == task_id:
            task_key = event.id
        elif isinstance(event, events.ActivityTaskClosed) and event.scheduled_event_id == task_key:
            return event.id
    return len(history)


def _iter_failure_keys(failure: FailureInfo) -> Iterator[tuple[str, str]]:
    """Yields a key that identifies `failure`, then the keys of its cause and group members."""
    yield _TIMEOUT_KEY if failure.type == "TimeoutError" else (failure.type, failure.message)
    if failure.type == "ChildError" and (match := _REQUEST_FAILURE.match(failure.message)):
        yield "ExternalFailure", match[1]
    for nested_failure in filter(None, (failure.cause, *failure.members)):
        yield from _iter_failure_keys(nested_failure)


def _get_step_key(event: AnyEvent) -> tuple[str, str] | None:
    if isinstance(event, events.ActivityTaskFailed | events.ChildWorkflowExecutionFailed):
        return next(_iter_failure_keys(event.failure))
    if isinstance(event, events.ExternalFailureEvent):
        return "ExternalFailure", event.workflow_id
    return _TIMEOUT_KEY if isinstance(event, events.ActivityTaskTimedOut) else None


def _reject_if_unsafe(run: Run, risks: Iterator[str]) -> None:
    if risk := next(risks, None):
        raise RepairRefused(f"workflow {run.workflow_id!r} {risk}; use force to accept that")


def _iter_risks(history: list[AnyEvent], boundary_id: int, is_retry: bool) -> Iterator[str]:
    """Yields each reason why it is unsafe to continue from the event `boundary_id`."""
    copied, dropped = history[:boundary_id], history[boundary_id:]
    completion_types = ActivityTaskCompleted | events.ChildWorkflowExecutionCompleted
    relies_on_steps = is_retry or any(isinstance(event, completion_types) for event in copied)
    for event in dropped:
        marker_name = event.marker_name if type(event) is events.MarkerRecorded else None
        if relies_on_steps and marker_name == forks.COMPENSATING_MARKER:
            yield "has compensated its saga, which undid steps that a new run would rely on"
        if is_retry and type(event) is events.WorkflowUpdateAccepted:
            yield f"accepted the update {event.name} after the failed step, which would be lost"
        if (
            is_retry
            and isinstance(event, _CALL_TYPES)
            and (event.input or "").startswith(CODEC_PREFIX)
        ):
            yield "would repeat the calls after the failed step, unless PERDURE_CODEC is set"
    completions = (event for event in dropped[1:] if type(event) is ActivityTaskCompleted)
    reused_ids = {event.scheduled_event_id for event in completions}
    repeated = list(forks.find_pending_operations(copied).activities.values())
    if is_retry:
        repeated += [event for event in dropped if type(event) is events.ActivityTaskScheduled]
    for scheduled in repeated:
        if not scheduled.activity.idempotent and not (is_retry and scheduled.id in reused_ids):
            yield f"may have started {scheduled.activity.name}, which must not run twice"
