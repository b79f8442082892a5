"""Schedules decision tasks. A run has at most one started task, and one scheduled behind it."""

from perdure.coordinator.state import decision_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.state import DECISION_KEY, OpenDecision


def schedule_decision_task(state: MutableState) -> None:
    """Call after adding an event that the workflow must react to."""
    task = state.decision_task
    if state.is_applying_decisions:
        decision_transitions.request_task_after_decisions(state)
    elif task is None:
        if state.run.workflow.activity is None:  # a standalone task has no decider
            decision_transitions.create_task(state, decision_transitions.add_scheduled_event(state))
    elif task.started_event_id:
        if not task.next_scheduled_event_id:
            decision_transitions.schedule_next_task(state, task)
    elif task.speculative:
        decision_transitions.end_speculation(state, task)


def schedule_delayed_task(state: MutableState, delay_ms: int) -> None:
    due_ms = state.context.now_ms + delay_ms + 1
    event_id = decision_transitions.add_scheduled_event(state)
    task = OpenDecision(DECISION_KEY, due_ms, not_before_ms=due_ms, scheduled_event_id=event_id)
    state.add_item(task)


def schedule_speculative_task(state: MutableState) -> None:
    """Creates a task for the waiting updates, which adds no events unless it accepts one."""
    if state.updates and state.decision_task is None:
        decision_transitions.create_task(state, scheduled_event_id=0)


def cancel_delay(state: MutableState) -> None:
    """Ends the wait of a delayed start, or the backoff of a failed decision task."""
    if (task := state.decision_task) is not None and task.not_before_ms:
        decision_transitions.end_delay(state, task)
