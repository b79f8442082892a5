"""Closes a run: by its own decision, by continuing as new, by termination or by its timeout."""

from msgspec.structs import replace

from perdure.coordinator.rules import (
    children,
    queries,
    replies,
    run_permits,
    signals,
    starts,
    updates,
    waiters,
)
from perdure.coordinator.rules.activities import abandon_activity
from perdure.coordinator.rules.decision_scheduling import schedule_decision_task
from perdure.coordinator.state import decision_transitions, run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import decisions, events
from perdure.shared.protocol import state as records
from perdure.shared.protocol.outcomes import get_outcome
from perdure.shared.protocol.requests import Cancel, Reply, Terminate
from perdure.shared.protocol.value_types import ClosePolicy, Outcome, Status


def apply_close_decision(
    state: MutableState, decision: decisions.CloseDecision, completed_event_id: int
) -> None:
    event: events.AnyEvent
    match decision:
        case decisions.CompleteWorkflowExecution(result):
            event = state.add_event(events.WorkflowExecutionCompleted, completed_event_id, result)
        case decisions.FailWorkflowExecution(failure):
            event = state.add_event(events.WorkflowExecutionFailed, completed_event_id, failure)
        case decisions.CancelWorkflowExecution(details):
            event = state.add_event(events.WorkflowExecutionCanceled, completed_event_id, details)
    _close_workflow(state, event)


def handle_cancel(state: MutableState, sender: str, request: Cancel) -> Reply:
    """A run that waits for its permit and has run no code has no cleanup, so it closes at once."""
    reply, permit, run = (
        signals.handle_cancel(state, sender, request),
        state.get_run_permit(),
        state.run,
    )
    if permit and not permit.granted and run.cancel_requested and not run.previous_started_event_id:
        apply_close_decision(state, decisions.CancelWorkflowExecution(), completed_event_id=0)
    return reply


def handle_terminate(state: MutableState, sender: str, request: Terminate) -> Reply:
    start_id, reason, details = request.start_request_id, request.reason, request.details
    if rejection := replies.reject_unless_open(state, request, request.run_id, start_id):
        return rejection
    policy = state.semantics.get_child_policy(state.run, request.child_policy)
    cause = None if start_id is None else "CHILD_POLICY_APPLIED"
    fields = policy, reason, details, cause, request.actor
    _close_workflow(state, state.add_event(events.WorkflowExecutionTerminated, *fields), policy)
    return replies.accept_request(state, request)


def time_out_workflow(state: MutableState, timeout: records.WorkflowTimeout) -> None:
    policy = state.semantics.get_child_policy(state.run, None)
    _close_workflow(state, state.add_event(events.WorkflowExecutionTimedOut, policy), policy)


def continue_as_new(
    state: MutableState, decision: decisions.ContinueAsNewWorkflowExecution, completed_event_id: int
) -> None:
    """`decision.unhandled_signals` must already include every signal that carries over."""
    previous, spec, input = state.run, decision.workflow, decision.input
    if inherits := state.semantics.continuation_inherits:
        trace, timeout_ms = previous.workflow.trace, previous.workflow.timeout_ms
        context = spec.context or previous.workflow.context
        spec = replace(spec, trace=trace, context=context, timeout_ms=timeout_ms, delay_ms=0)
        spec = replace(spec, limit=previous.workflow.limit, attributes=previous.workflow.attributes)
    was_paused, run_id = previous.status is Status.PAUSED, starts.generate_run_id(state)
    state.add_event(events.WorkflowExecutionContinuedAsNew, completed_event_id, run_id, spec, input)
    _close_run(state, Outcome(Status.CONTINUED), run_id)
    for item in list(state.items.values()):
        is_external_wait = type(item) is records.OpenChild and item.close_policy is None
        is_inheritable = isinstance(item, records.OpenChild | records.WorkflowTimeout)
        if is_external_wait or (is_inheritable and not inherits):
            state.remove_item(item)

    for update in [update for update in state.updates.values() if update.run_id is not None]:
        updates.abandon_update(state, update.request_id, is_accepted=False)

    run = records.Run(
        state.workflow_id,
        run_id,
        spec,
        state.context.now_ms,
        previous.start_request_id,
        sticky_decider=previous.sticky_decider,
        parent=previous.parent,
        continued_from=previous.run_id,
    )
    starts.open_run(state, run, input)
    if not inherits:
        starts.start_workflow_timeout(state)
    if was_paused:
        state.add_event(events.WorkflowExecutionPaused)
        run_transitions.set_status(state, Status.PAUSED)
    for signal in decision.unhandled_signals:
        signals.record_signal(state, signal, None)
    queries.move_queries_to_new_run(state)
    schedule_decision_task(state)


def _close_workflow(
    state: MutableState, event: events.AnyEvent, child_policy: ClosePolicy | None = None
) -> None:
    _close_run(state, get_outcome(event))
    for item in list(state.items.values()):
        if type(item) is records.OpenChild:
            children.apply_close_policy(state, item, child_policy)
        elif type(item) is records.CompletionSubscriber:
            waiters.notify_subscriber(state, item)
        elif type(item) is records.WorkflowTimeout:
            state.remove_item(item)
        elif type(item) is records.RunPermit:
            run_permits.release_permit(state, item)
    for update_id in list(state.updates):
        updates.abandon_update(state, update_id, is_accepted=False)
    waiters.notify_waiters(state)
    queries.dispatch_ready_queries(state)


def _close_run(state: MutableState, outcome: Outcome, continued_as: str | None = None) -> None:
    """Also removes the items that can never carry over to another run."""
    run_transitions.close_run(state, outcome, continued_as)
    for item in list(state.items.values()):
        if type(item) is records.OpenActivity:
            abandon_activity(state, item)
        elif type(item) is records.OpenDecision:
            decision_transitions.remove_task(state, item)
        elif isinstance(item, records.OpenTimer | records.ReusableResult):
            state.remove_item(item)
        elif type(item) is records.OpenUpdate:
            state.remove_item(item)
            updates.abandon_update(state, item.update_id, is_accepted=True)
