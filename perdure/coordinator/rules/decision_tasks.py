"""A decision task, from its dispatch to its result.

A task that fails or is lost is dispatched again unchanged, so a stuck run's history does not grow.
"""

from typing import cast

from msgspec import Raw, msgpack
from msgspec.structs import replace

from perdure.coordinator.internal_messages import TaskLost
from perdure.coordinator.rules import (
    compatibility,
    decision_handlers,
    decision_scheduling,
    replies,
    updates,
)
from perdure.coordinator.rules.crash_attribution import (
    DECIDER_LOST,
    attribute_crash,
    draw_jitter_ms,
)
from perdure.coordinator.rules.queries import dispatch_ready_queries
from perdure.coordinator.rules.signals import list_unseen_signals
from perdure.coordinator.rules.waiters import notify_waiters_of_failure
from perdure.coordinator.state import decision_transitions, run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.backoff import compute_backoff
from perdure.shared.builds.gap_analysis import get_gap_policy
from perdure.shared.protocol import events, messages
from perdure.shared.protocol.decisions import AnyDecision, ContinueAsNewWorkflowExecution
from perdure.shared.protocol.requests import ErrorCode, Reply, ReportDecision
from perdure.shared.protocol.state import OpenDecision
from perdure.shared.protocol.value_types import FailureInfo, Payload, TaskToken

MIN_OMITTED_BYTES = 4 * 1024
_SCHEDULED_TAG = Raw(msgpack.encode(events.ActivityTaskScheduled.__struct_config__.tag))
_split_event = msgpack.Decoder(dict[str, Raw]).decode
_UPDATE_IGNORED = FailureInfo("invalid", "the decider neither accepted nor rejected the update")


def dispatch_task(
    state: MutableState, task: OpenDecision, member: str, identity: str, build: str = ""
) -> messages.DecisionTask:
    task_token, run = state.assign_task(task, member), state.run
    if state.semantics.deciders_poll:
        queue = state.get_route(task).queue
        return messages.DecisionTask(task_token, run.run_id, run.workflow, 0, 0, 0, [], queue=queue)
    if task.started_event_id:  # it was dispatched before, and its events are in the history
        decision_transitions.end_speculation(state, task)
    else:
        decision_transitions.start_task(state, task, identity)
    new_events = state.get_events_after(run.previous_started_event_id) or []
    if task.started_event_id < run.last_event_id:
        del new_events[task.started_event_id - run.previous_started_event_id :]
    # Release 0.1.0 names no build, and needs every input.
    if state.recent_event_bytes >= MIN_OMITTED_BYTES and build and member == run.sticky_decider:
        _omit_large_inputs(new_events, state.committed_event_id - run.previous_started_event_id)
    if state.updates or task.has_updates:
        decision_transitions.attach_updates(state, task, updates.select_batch(state))
    return messages.DecisionTask(
        task_token,
        run.run_id,
        run.workflow,
        run.last_decision_nonce,
        task.started_event_id,
        task.started_ms,
        cast("list[events.AnyEvent]", new_events),  # already encoded
        state.dispatched_updates,
        task.speculative,
        "",
        get_gap_policy(task.build_results, build),
    )


def _omit_large_inputs(new_events: list[Raw], committed_count: int) -> None:
    """The decider sent these inputs itself. If it has evicted the run, it reads the store."""
    for index, encoded in enumerate(new_events[: max(committed_count, 0)]):
        if len(encoded) >= MIN_OMITTED_BYTES:
            fields = _split_event(encoded)  # It neither reads nor copies the input.
            if fields["type"] == _SCHEDULED_TAG:
                new_events[index] = Raw(msgpack.encode(fields | {"input": None}))


def can_precede_commit(state: MutableState, message: messages.DecisionTask) -> bool:
    """Whether the decider may be sent the task before its events are committed.

    Its decisions, and the run that it caches, are valid only with the task's nonce, which is lost
    together with those events. But the events that the task omits must be in the store, and a
    speculative task may leave the run cached under an older nonce.
    """
    if state.must_commit_first or state.semantics.deciders_poll:
        return False
    if message.events and not message.speculative:
        return state.run.previous_started_event_id <= state.committed_event_id
    return state.run.last_event_id <= state.committed_event_id


def handle_result(state: MutableState, sender: str, report: messages.DecisionTaskResult) -> None:
    task, decisions = _find_task(state, report.task_token), report.decisions
    if task is None or (report.gaps and compatibility.reroute_decision_task(state, task, report)):
        return
    if task.has_updates and not state.dispatched_updates:
        # A reload dropped the updates, so an accepted one's message id could not be recorded.
        decision_transitions.requeue_task(state, task)
        return
    if message := decision_handlers.find_exceeded_limit(state, decisions):
        failure = FailureInfo("LimitExceeded", message)
        _notify_if_newly_stuck(state, task, sender, report.build, failure)
        _fail_task(state, task, failure)
        return
    if decisions and type(last := decisions[-1]) in decision_handlers.CLOSE_DECISIONS:
        carried_signals = None
        if type(last) is ContinueAsNewWorkflowExecution:
            carried_signals = list_unseen_signals(state, task)
            unhandled_signals = last.unhandled_signals + (carried_signals or ())
            decisions = [*decisions[:-1], replace(last, unhandled_signals=unhandled_signals)]
        if task.has_unseen_cancel or (task.unseen_signal_count and carried_signals is None):
            _discard_task(state, task, "UNHANDLED_DECISION")
            if state.decision_task is not None:
                decision_transitions.defer_new_signals(state, state.decision_task)
            return
    run, dispatched_updates = state.run, state.dispatched_updates
    for update_id, failure in report.rejected_updates.items() if report.rejected_updates else ():
        updates.reject_update(state, update_id, ErrorCode.REJECTED, failure)
    run_transitions.record_decider(state, sender, report.rejected_signals, report.awaited_handlers)
    if task.speculative and not decisions:
        _discard_task(state, task, "NO_DECISIONS")
    else:
        _complete_task(state, task, decisions, run_transitions.record_build(state, report.build))
    for update in dispatched_updates:
        if state.run is run and update.request_id in state.updates:
            updates.reject_update(state, update.request_id, ErrorCode.INVALID, _UPDATE_IGNORED)


def handle_failure(state: MutableState, sender: str, report: messages.DecisionTaskFailure) -> None:
    task = _find_task(state, report.task_token)
    if task is None or compatibility.reroute_decision_task(state, task, report):
        return
    if not task.has_updates and not task.speculative:
        _notify_if_newly_stuck(state, task, sender, report.build)
        _fail_task(state, task, report.failure)
        return
    # The error may come from an update handler, so the task is retried without its updates.
    for update in state.dispatched_updates:
        updates.reject_update(state, update.request_id, ErrorCode.STUCK, report.failure)
    if task.speculative:
        _discard_task(state, task, "NO_DECISIONS")
    else:
        decision_transitions.requeue_task(state, task)


def handle_task_lost(state: MutableState, sender: str, report: TaskLost) -> None:
    task = _find_task(state, report.task_token)
    if task is None:
        return
    if task.claim_id:  # a poller may have the task, so it ends by its report or its timeout
        state.release_member(task)
    elif state.semantics.deciders_poll:  # an endpoint runs no workflow code that could crash it
        decision_transitions.requeue_task(state, task)
    elif attribute_crash(state, task, report) and not task.speculative:
        _fail_task(state, task, DECIDER_LOST)
    else:
        delay_ms = draw_jitter_ms(state, task, report)
        decision_transitions.requeue_task(state, task, delay_ms)


def handle_rejection(state: MutableState, sender: str, report: messages.TaskRejected) -> None:
    task = _find_task(state, report.task_token)
    if task is not None and task.claim_id:  # its start is in the history, but no poller has it
        _time_out_task(state, task)
    else:
        handle_task_lost(state, sender, TaskLost(report.task_token))


def handle_deadline(state: MutableState, task: OpenDecision) -> None:
    if task.not_before_ms:
        decision_transitions.end_delay(state, task)
    else:
        _time_out_task(state, task)


# Reports for deciders that poll


def handle_claim(state: MutableState, sender: str, report: messages.ClaimRequest) -> None:
    task_token, claim_id = report.task_token, report.claim_id
    task = _find_task(state, task_token)
    if task is None or task.claim_id not in (0, claim_id):
        state.send(sender, messages.CancelAttempt(task_token))
        return
    if not task.claim_id:
        decision_transitions.claim_task(state, task, claim_id, report.identity)
    started_id, previous_id = task.started_event_id, state.run.previous_started_event_id
    state.send(sender, messages.ClaimGranted(task_token, claim_id, started_id, previous_id))


def handle_deferral(state: MutableState, sender: str, report: messages.AttemptResult) -> None:
    """The endpoint has delivered the task to its poller, or else has "cancelled" the delivery."""
    state.acknowledge_result(sender, report.task_token.nonce)
    task = _find_task(state, report.task_token)
    if report.status == "cancelled":
        handle_rejection(state, sender, messages.TaskRejected(report.task_token))
    elif task is not None and task.claim_id:
        state.release_member(task)


def handle_report_by_token(state: MutableState, sender: str, request: ReportDecision) -> Reply:
    task = _find_task(state, request.task_token)
    if task is None or not task.claim_id:
        message = "the task token is stale: its decision task has completed or timed out"
        return replies.reject_request(state, request, ErrorCode.STALE_TASK_TOKEN, message)
    if limit_message := decision_handlers.find_exceeded_limit(state, request.decisions):
        return replies.reject_request(state, request, ErrorCode.OVER_LIMIT, limit_message)
    reply = replies.accept_request(state, request)
    context, queue = request.execution_context, request.queue
    timeout_ms = None if queue is None else request.queue_timeout_ms
    _complete_task(state, task, request.decisions, None, context, queue, timeout_ms)
    return reply


# Shared steps


def _find_task(state: MutableState, task_token: TaskToken) -> OpenDecision | None:
    task = state.decision_task
    return task if task is not None and task.nonce == task_token.nonce != 0 else None


def _complete_task(
    state: MutableState,
    task: OpenDecision,
    decisions: list[AnyDecision],
    new_build: str | None,
    context: Payload | None = None,
    queue: str | None = None,
    timeout_ms: int | None = None,
) -> None:
    run = state.run
    fields = task.scheduled_event_id, task.started_event_id, context, queue, timeout_ms, new_build
    event = state.add_event(events.DecisionTaskCompleted, *fields)
    decision_transitions.complete_task(state, task)
    has_unseen_events = bool(task.next_scheduled_event_id)
    decision_handlers.apply_decisions(state, decisions, event.id, has_unseen_events)
    decision_transitions.finish_applying_decisions(state)
    if state.is_open and state.run is run:
        _create_next_task(state, task, is_required=state.needs_decision_task)
    if state.queries:
        dispatch_ready_queries(state)


def _time_out_task(state: MutableState, task: OpenDecision) -> None:
    state.add_event(events.DecisionTaskTimedOut, task.scheduled_event_id, task.started_event_id)
    decision_transitions.remove_task(state, task)
    _create_next_task(state, task, is_required=True)


def _discard_task(state: MutableState, task: OpenDecision, cause: str) -> None:
    scheduled_id, started_id = task.scheduled_event_id, task.started_event_id
    if 0 < started_id <= state.run.last_event_id:
        state.add_event(events.DecisionTaskDiscarded, scheduled_id, started_id, cause)
    decision_transitions.remove_task(state, task)
    _create_next_task(state, task, is_required=False)


def _create_next_task(state: MutableState, previous: OpenDecision, is_required: bool) -> None:
    if previous.next_scheduled_event_id:
        decision_transitions.create_task(state, previous.next_scheduled_event_id)
    elif is_required:
        decision_scheduling.schedule_decision_task(state)
    else:
        decision_scheduling.schedule_speculative_task(state)


def _notify_if_newly_stuck(
    state: MutableState,
    task: OpenDecision,
    decider: str,
    build: str,
    failure: FailureInfo | None = None,
) -> None:
    """A decider of release 0.1.0 names no build, and could not decode the message."""
    if build and not (task.failure_count or task.speculative):
        task_token = TaskToken(state.workflow_id, task.key, task.nonce)
        state.send(decider, messages.RunStuck(task_token, state.run.run_id, failure))


def _fail_task(state: MutableState, task: OpenDecision, failure: FailureInfo) -> None:
    for update_id in list(state.updates):
        updates.reject_update(state, update_id, ErrorCode.STUCK, failure)
    if task.speculative:
        _discard_task(state, task, "NO_DECISIONS")
        return
    max_delay_ms = 1000 * state.context.runtime.timing.max_decision_retry_delay_s
    delay_ms = int(compute_backoff(task.failure_count, 1000, max_delay_ms))
    decision_transitions.fail_task(state, task, failure, delay_ms)
    notify_waiters_of_failure(state)
    dispatch_ready_queries(state)
