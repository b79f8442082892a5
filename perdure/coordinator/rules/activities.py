"""An activity, from its scheduling to its closing event. `attempts` handles workers' reports.

Retried attempts are counted on the pending item, and add no events.
"""

from msgspec.structs import replace

from perdure.coordinator.rules import crash_attribution, permits, reusable_results, timeouts
from perdure.coordinator.rules.decision_scheduling import schedule_decision_task
from perdure.coordinator.state import activity_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.stream_transitions import discard_attempt_items
from perdure.shared.backoff import compute_backoff
from perdure.shared.builds import gap_analysis
from perdure.shared.protocol import events
from perdure.shared.protocol.decisions import RequestCancelActivityTask, ScheduleActivityTask
from perdure.shared.protocol.messages import ActivityTask, CancelAttempt, CancelReason
from perdure.shared.protocol.retries import can_retry
from perdure.shared.protocol.state import ActivityState, OpenActivity
from perdure.shared.protocol.value_types import FailureInfo, Payload, TaskToken, TimeoutType

# The timeouts that end only the attempt, with the names of their activity options.
_RETRIED_TIMEOUT_OPTIONS: dict[TimeoutType, str] = {
    "START_TO_CLOSE": "timeout",
    "HEARTBEAT": "heartbeat_timeout",
}


def schedule_activity(
    state: MutableState, decision: ScheduleActivityTask, completed_event_id: int
) -> None:
    activity_id, spec, input = decision.activity_id, decision.activity, decision.input
    if state.find_item(OpenActivity, activity_id):
        fields = "ACTIVITY_ID_ALREADY_IN_USE", activity_id, spec
        state.add_event(events.ScheduleActivityTaskFailed, completed_event_id, *fields)
        schedule_decision_task(state)
        return
    event = state.add_event(
        events.ActivityTaskScheduled, completed_event_id, activity_id, spec, input, decision.control
    )
    task = OpenActivity(event.id, 0, scheduled_event=event)
    state.add_item(task)
    if state.run.forked_from is not None:
        call_hash = reusable_results.hash_call(spec, decision.input_digest or input)
        reused_event = state.take_reusable_result(call_hash)
        if type(reused_event) is events.ActivityTaskCompleted:
            complete_activity(state, task, reused_event.result)
            return
    schedule_attempt(state, task, spec.delay_ms)


def schedule_attempt(state: MutableState, task: OpenActivity, delay_ms: int = 0) -> None:
    if delay_ms > 0:
        activity_transitions.begin_delay(state, task, delay_ms)
        timeouts.update_deadline(state, task)
    else:
        activity_transitions.end_delay(state, task)
        submit_attempt(state, task)


def submit_attempt(state: MutableState, task: OpenActivity) -> None:
    """Enqueues a ready attempt or requests its permit, unless the run is paused or must wait."""
    limit = task.scheduled_event.activity.limit
    if not state.can_start_tasks() or state.has_awaited_attempts():
        suspend_attempt(state, task)
    elif limit is not None and task.build_results and not _has_eligible_build(state, task):
        suspend_attempt(state, task)  # it waits for a build without a permit, which others need
        activity_transitions.enqueue_attempt(state, task)
    elif limit is None or task.permit_granted:
        activity_transitions.enqueue_attempt(state, task)
    else:
        permits.request_permit(state, task)
    timeouts.update_deadline(state, task)


def _has_eligible_build(state: MutableState, task: OpenActivity) -> bool:
    live_builds = state.context.list_live_builds(state.get_route(task))
    return bool(
        gap_analysis.select_builds(gap_analysis.build_ranking(task.build_results), live_builds)
    )


def request_missing_permit(state: MutableState, task: OpenActivity) -> bool:
    """Call before dispatching a task with compatibility results. Returns whether it must wait."""
    if task.scheduled_event.activity.limit is None or task.permit_granted:
        return False
    suspend_attempt(state, task)
    submit_attempt(state, task)
    return True


def suspend_attempt(state: MutableState, task: OpenActivity) -> None:
    """Releases the permit, so that other runs do not wait for a paused one."""
    permits.release_task_permit(state, task)
    activity_transitions.suspend_attempt(state, task)


def dispatch_attempt(
    state: MutableState, task: OpenActivity, member: str, identity: str, is_poller: bool
) -> ActivityTask:
    task_token = activity_transitions.dispatch_attempt(state, task, member, identity, is_poller)
    timeouts.update_deadline(state, task)
    run, scheduled = state.run, task.scheduled_event
    spec = scheduled.activity
    if run.workflow.context is not None and spec.context is None:
        spec = replace(spec, context=run.workflow.context)
    return ActivityTask(
        task_token,
        run.run_id,
        spec,
        scheduled.activity_id,
        scheduled.input,
        task.attempt,
        f"{task.scheduling_run_id or run.run_id}-{task.key}",
        task.heartbeat_details,
        run.workflow.trace,
        run.workflow.domain,
        task.crash_count >= crash_attribution.MIN_CRASHES_TO_SUSPECT,
        failure_count=task.failure_count,
        completed_input=task.completed_input,
    )


def request_cancel(
    state: MutableState, decision: RequestCancelActivityTask, completed_event_id: int
) -> None:
    activity_id = decision.activity_id
    task = state.find_item(OpenActivity, activity_id)
    if task is None:
        fields = "ACTIVITY_ID_UNKNOWN", activity_id
        state.add_event(events.RequestCancelActivityTaskFailed, completed_event_id, *fields)
        schedule_decision_task(state)
        return
    event = state.add_event(events.ActivityTaskCancelRequested, completed_event_id, activity_id)
    activity_transitions.record_cancel_request(state, task, event.id)
    if task.member and not task.member_is_poller:
        send_cancel(state, task, "requested")
    elif not (task.started_ms and state.semantics.cancels_activity_by_heartbeat):
        close_as_cancelled(state, task)


def complete_activity(state: MutableState, task: OpenActivity, result: Payload | None) -> None:
    summary = _summarize_retries(task)
    state.add_event(events.ActivityTaskCompleted, task.key, task.started_event_id, result, summary)
    _remove_activity(state, task)


def close_as_cancelled(
    state: MutableState, task: OpenActivity, details: Payload | None = None
) -> None:
    started_id, cancel_id = task.started_event_id, task.cancel_event_id
    state.add_event(events.ActivityTaskCanceled, task.key, started_id, cancel_id, details)
    if state.run.cancel_requested:
        discard_attempt_items(state, task, is_conditional=True)
    _remove_activity(state, task)


def fail_attempt(
    state: MutableState, task: OpenActivity, failure: FailureInfo, *, is_running: bool = False
) -> None:
    """Retries the activity if its policy allows that, and otherwise fails it.

    With `is_running`, the attempt is cancelled, and the run's next attempts wait until it ends.
    """
    if _can_retry(task, failure):
        if is_running:
            _abandon_attempt(state, task, "requested")
        delay_ms = max(_compute_retry_delay_ms(task), failure.retry_after_ms)
        retry_attempt(state, task, delay_ms, failure)
        return
    summary = _summarize_retries(task)
    state.add_event(events.ActivityTaskFailed, task.key, task.started_event_id, failure, summary)
    discard_attempt_items(state, task)
    if is_running:
        _abandon_attempt(state, task, "requested")
    _remove_activity(state, task)


def retry_attempt(
    state: MutableState, task: OpenActivity, delay_ms: int, failure: FailureInfo | None = None
) -> None:
    permits.release_task_permit(state, task)
    activity_transitions.begin_next_attempt(state, task, failure)
    schedule_attempt(state, task, delay_ms)


def handle_deadline(state: MutableState, task: OpenActivity) -> None:
    now_ms = state.context.now_ms
    timeout = timeouts.find_next_timeout(state, task)
    if timeout is not None and timeout[0] <= now_ms:
        if state.semantics.awaits_stopped_attempts and activity_transitions.may_be_running(task):
            activity_transitions.record_timeout(state, task, timeout[1])
            timeouts.update_deadline(state, task)
            send_cancel(state, task, "timeout")
        else:
            _abandon_attempt(state, task, "timeout")
            apply_timeout(state, task, timeout[1])
    elif task.state is ActivityState.DELAYED and task.not_before_ms <= now_ms:
        schedule_attempt(state, task)
    else:
        timeouts.update_deadline(state, task)


def abandon_activity(state: MutableState, task: OpenActivity) -> None:
    """Removes an activity whose run closed, and cancels its attempt."""
    discard_attempt_items(state, task, is_conditional=True)
    _abandon_attempt(state, task, "requested")
    _remove_activity(state, task)


def send_cancel(state: MutableState, task: OpenActivity, reason: CancelReason) -> None:
    task_token = TaskToken(state.workflow_id, task.key, task.nonce)
    state.send(task.member, CancelAttempt(task_token, reason))


def _abandon_attempt(state: MutableState, task: OpenActivity, reason: CancelReason) -> None:
    if task.member:
        send_cancel(state, task, reason)
        activity_transitions.abandon_attempt(state, task, permits.get_limiter_id(task))


def apply_timeout(state: MutableState, task: OpenActivity, timeout_type: TimeoutType) -> None:
    """Retries or closes an activity whose attempt has stopped, or is not awaited."""
    if option := _RETRIED_TIMEOUT_OPTIONS.get(timeout_type):
        message = f"the attempt ran past its {option}"
        failure = FailureInfo("TimeoutError", message, lineage=("builtins.TimeoutError",))
        if _can_retry(task, failure):
            retry_attempt(state, task, _compute_retry_delay_ms(task), failure)
            return
    fields = task.key, task.started_event_id, timeout_type, task.heartbeat_details
    state.add_event(events.ActivityTaskTimedOut, *fields, _summarize_retries(task))
    discard_attempt_items(state, task)
    _remove_activity(state, task)


def _can_retry(task: OpenActivity, failure: FailureInfo) -> bool:
    spec = task.scheduled_event.activity
    return not (task.claim_id or task.cancel_event_id) and can_retry(
        spec, failure, task.failure_count
    )


def _compute_retry_delay_ms(task: OpenActivity) -> int:
    retry, retry_index = task.scheduled_event.activity.retry, task.failure_count
    return int(compute_backoff(retry_index, retry.initial_ms, retry.maximum_ms, retry.backoff))


def _summarize_retries(task: OpenActivity) -> events.RetrySummary | None:
    if task.attempt == 1:
        return None
    attempt_count = task.attempt if task.nonce else task.attempt - 1  # only dispatched attempts
    return events.RetrySummary(
        attempt_count, task.first_failure, task.latest_failure, task.identity, task.started_ms
    )


def _remove_activity(state: MutableState, task: OpenActivity) -> None:
    if task.permit_id:
        permits.release_task_permit(state, task)
    state.withdraw_task(task)
    state.remove_item(task)
    if state.is_open:
        schedule_decision_task(state)
