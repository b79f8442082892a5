"""Reports about an attempt, from its member or by task token, and the loss of an attempt."""

from perdure.coordinator.internal_messages import TaskLost
from perdure.coordinator.rules import (
    activities,
    compatibility,
    crash_attribution,
    permits,
    replies,
    streams,
    timeouts,
)
from perdure.coordinator.state import activity_transitions, stream_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import messages
from perdure.shared.protocol.requests import CheckResult, ErrorCode, Reply, ReportActivity
from perdure.shared.protocol.state import AbandonedAttempt, ActivityState, OpenActivity
from perdure.shared.protocol.value_types import FailureInfo, TaskToken

OUTCOME_UNKNOWN = FailureInfo(
    "OutcomeUnknown",
    "outcome unknown: its worker was lost after it started, and it must not run twice",
    retryable=False,
)
WORKER_LOST = FailureInfo("WorkerLost", "its workers keep dying while they run it")
STREAM_ITEMS_LOST = FailureInfo("StreamItemsLost", "the store lost stream items of this attempt")
INTERRUPTED_DELAY_MS = 100
_DEFAULT_FAILURE = FailureInfo("Exception", "the activity failed")


def handle_claim(state: MutableState, sender: str, report: messages.ClaimRequest) -> None:
    task_token, claim_id = report.task_token, report.claim_id
    task = _find_task(state, task_token)
    if task is not None and not (task.claim_id or task.cancel_event_id or task.expired_timeout):
        activity_transitions.record_claim(state, task, claim_id, report.identity)
        _record_running(state, task, 0)
    if task is not None and task.claim_id == claim_id and not task.expired_timeout:
        state.send(sender, messages.ClaimGranted(task_token, claim_id, task.started_event_id))
    else:
        state.send(sender, messages.CancelAttempt(task_token))


def handle_progress(state: MutableState, sender: str, report: messages.AttemptProgress) -> None:
    task = _find_task(state, report.task_token)
    if task is None:
        is_awaited = state.find_item(AbandonedAttempt, report.task_token.nonce) is not None
        reason: messages.CancelReason = "requested" if is_awaited else "reassigned"
        state.send(sender, messages.CancelAttempt(report.task_token, reason))
        return
    if task.expired_timeout or task.cancel_event_id:
        reason = "timeout" if task.expired_timeout else "requested"
        state.send(sender, messages.CancelAttempt(report.task_token, reason))
    if report.heartbeat:
        activity_transitions.record_heartbeat(state, task, report.progress)
        activity_transitions.record_details(state, task, report.details)
    if report.heartbeat or task.state is ActivityState.DISPATCHED:
        _record_running(state, task, report.elapsed_ms)


def handle_append(state: MutableState, sender: str, report: messages.AppendToStreams) -> None:
    task, failure = _find_task(state, report.task_token), None
    if task is not None:
        expected_number = (task.streams.sequence_number if task.streams else 0) + 1
        if report.sequence_number > expected_number:  # the store has rolled back
            failure = STREAM_ITEMS_LOST
        elif report.sequence_number == expected_number:
            if message := streams.find_exceeded_limit(state, report.chunks):
                failure = FailureInfo("LimitExceeded", message, retryable=False)
            else:
                stream_transitions.append_attempt_chunks(state, task, report.chunks)
        if failure is not None:
            _ensure_started(state, task, state.context.now_ms - task.dispatched_ms)
            activities.fail_attempt(state, task, failure, is_running=True)
    nonce, is_rejected = report.task_token.nonce, task is None or failure is not None
    state.send(sender, messages.StreamAck(nonce, report.sequence_number, is_rejected))


def handle_result(state: MutableState, sender: str, report: messages.AttemptResult) -> None:
    state.acknowledge_result(sender, report.task_token.nonce)
    task = _find_task(state, report.task_token)
    if task is None:
        _end_abandoned_attempt(state, report.task_token, has_started=True)
        return
    if task.claim_id or task.attempt > 1:
        # Workflow code could crash a process that holds the only copy of this result.
        state.require_commit_first()
    if task.expired_timeout:
        if report.status != "completed":
            activity_transitions.record_details(state, task, report.result)
        activities.apply_timeout(state, task, task.expired_timeout)
        return
    if report.status == "completed":
        _ensure_started(state, task, report.elapsed_ms)
        activities.complete_activity(state, task, report.result)
        return
    if report.status == "incompatible" and not task.cancel_event_id:
        if report.completed_input is None:
            compatibility.record_attempt_gaps(state, task, report)
        else:
            activity_transitions.record_completed_input(state, task, report.completed_input)
        _requeue_attempt(state, task)
        return
    activity_transitions.record_details(state, task, report.result)
    if report.status == "failed":
        _ensure_started(state, task, report.elapsed_ms)
        activities.fail_attempt(state, task, report.failure or _DEFAULT_FAILURE)
    elif report.status == "deferred":
        _record_running(state, task, report.elapsed_ms)
        activity_transitions.defer_attempt(state, task, report.result_schema)
        if task.cancel_event_id and not state.semantics.cancels_activity_by_heartbeat:
            activities.close_as_cancelled(state, task)
    elif task.cancel_event_id:
        activities.close_as_cancelled(state, task)
    elif task.member_is_poller:  # the endpoint could not deliver the task
        _requeue_attempt(state, task)
    elif task.claim_id:
        activities.fail_attempt(state, task, OUTCOME_UNKNOWN)
    else:  # the worker cancelled the attempt because it is shutting down
        activities.retry_attempt(state, task, INTERRUPTED_DELAY_MS)


def handle_rejection(state: MutableState, sender: str, report: messages.TaskRejected) -> None:
    task = _find_task(state, report.task_token)
    if task is None:
        _end_abandoned_attempt(state, report.task_token, has_started=False)
    elif not task.member or (task.state is ActivityState.STARTED and not task.member_is_poller):
        return  # the member rejected a duplicate of the task, and runs the original
    elif task.expired_timeout:
        activities.apply_timeout(state, task, task.expired_timeout)
    elif task.cancel_event_id:
        activities.close_as_cancelled(state, task)
    else:
        _requeue_attempt(state, task)


def handle_task_lost(state: MutableState, sender: str, report: TaskLost) -> None:
    task = _find_task(state, report.task_token)
    if task is None:
        _end_abandoned_attempt(state, report.task_token, has_started=True)
        return
    if task.state is ActivityState.DEFERRED:
        return  # it was deferred while this report waited in the inbox
    if task.claim_id and task.member_is_poller:
        # A poller may have the task, so it ends only by a report with its token or by a timeout.
        activity_transitions.defer_attempt(state, task, None)
        return
    caused_crash = crash_attribution.attribute_crash(state, task, report)
    if not task.member_is_poller:  # a worker that is only paused reads this when it resumes
        activities.send_cancel(state, task, "reassigned")
    if task.expired_timeout:
        activities.apply_timeout(state, task, task.expired_timeout)
    elif task.claim_id:
        activities.fail_attempt(state, task, OUTCOME_UNKNOWN)
    elif task.cancel_event_id:
        activities.close_as_cancelled(state, task)
    elif task.member_is_poller or not task.scheduled_event.activity.idempotent:
        _requeue_attempt(state, task)
    elif caused_crash:
        activities.fail_attempt(state, task, WORKER_LOST)
    else:  # it may have started unreported, and the attempt number is a fencing token
        activities.retry_attempt(state, task, crash_attribution.draw_jitter_ms(state, task, report))


def handle_report_by_token(state: MutableState, sender: str, request: ReportActivity) -> Reply:
    if isinstance(task := find_task_or_reject(state, request), Reply):
        return task
    if request.report == "schema":  # from a client of release 0.1.0
        schema = task.result_schema or ("{}" if task.state is ActivityState.DEFERRED else None)
        return Reply(request.request_id, state.run.run_id, result_schema=schema)
    if request.report == "heartbeat":
        activity_transitions.record_heartbeat(state, task, None)
        activity_transitions.record_details(state, task, request.payload)
        _record_running(state, task, 0)
        is_cancelled = bool(task.cancel_event_id)
        return Reply(request.request_id, state.run.run_id, cancel_requested=is_cancelled)
    _ensure_started(state, task, state.context.now_ms - task.dispatched_ms)
    if request.report == "completed":
        activities.complete_activity(state, task, request.payload)
    elif request.report == "failed":
        failure, is_running = request.failure or _DEFAULT_FAILURE, not task.member_is_poller
        activities.fail_attempt(state, task, failure, is_running=is_running)
    else:
        activities.close_as_cancelled(state, task, request.payload)
    return replies.accept_request(state, request)


def find_task_or_reject(
    state: MutableState, request: ReportActivity | CheckResult
) -> OpenActivity | Reply:
    task = _find_task(state, request.task_token)
    if task is None or task.expired_timeout:
        message = "the task token is stale: its attempt finished, timed out or was cancelled"
        return replies.reject_request(state, request, ErrorCode.STALE_TASK_TOKEN, message)
    return task


def _find_task(state: MutableState, task_token: TaskToken) -> OpenActivity | None:
    task = state.items.get(task_token.task_key)
    if type(task) is OpenActivity and task.nonce == task_token.nonce and task_token.nonce:
        return task
    return None


def _ensure_started(state: MutableState, task: OpenActivity, elapsed_ms: int) -> None:
    """A worker reports a short attempt only once, with its result."""
    if not task.started_ms:
        activity_transitions.start_attempt(state, task, elapsed_ms)


def _record_running(state: MutableState, task: OpenActivity, elapsed_ms: int) -> None:
    if task.state is ActivityState.DISPATCHED:
        activity_transitions.start_attempt(state, task, elapsed_ms)
        permits.report_attempt_start(state, task)
    timeouts.update_deadline(state, task)


def _requeue_attempt(state: MutableState, task: OpenActivity) -> None:
    activity_transitions.withdraw_attempt(state, task)
    activities.submit_attempt(state, task)


def _end_abandoned_attempt(state: MutableState, task_token: TaskToken, has_started: bool) -> None:
    attempt = state.find_item(AbandonedAttempt, task_token.nonce)
    if attempt is None or attempt.nonce != task_token.nonce:
        return
    if attempt.permit_id and attempt.limit_key is not None:
        permits.release_permit(state, attempt.limit_key, attempt.permit_id, has_started)
    state.release_member(attempt)
    state.remove_item(attempt)
    if attempt.is_awaited and not state.has_awaited_attempts():
        for task in list(state.items.values()):
            if type(task) is OpenActivity and task.state is ActivityState.READY:
                activities.schedule_attempt(state, task)
