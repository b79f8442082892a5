"""Durable timers: each fires once, and never early."""

from perdure.coordinator.rules.decision_scheduling import schedule_decision_task
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import events
from perdure.shared.protocol.decisions import CancelTimer, StartTimer
from perdure.shared.protocol.state import OpenTimer


def start_timer(state: MutableState, decision: StartTimer, completed_event_id: int) -> None:
    timer_id, duration_ms, control = decision.timer_id, decision.start_to_fire_ms, decision.control
    if state.find_item(OpenTimer, timer_id):
        cause = "TIMER_ID_ALREADY_IN_USE"
        state.add_event(events.StartTimerFailed, completed_event_id, cause, timer_id)
        schedule_decision_task(state)
        return
    event = state.add_event(events.TimerStarted, completed_event_id, timer_id, duration_ms, control)
    open_timer(state, event)


def open_timer(state: MutableState, event: events.TimerStarted) -> None:
    # The clock is truncated to milliseconds, so without the extra 1 ms a timer could fire early.
    state.add_item(OpenTimer(event.id, event.time_ms + event.start_to_fire_ms + 1, event.timer_id))


def cancel_timer(state: MutableState, decision: CancelTimer, completed_event_id: int) -> None:
    timer_id = decision.timer_id
    if timer := state.find_item(OpenTimer, timer_id):
        state.add_event(events.TimerCanceled, completed_event_id, timer_id, timer.key)
        state.remove_item(timer)
    else:
        state.add_event(events.CancelTimerFailed, completed_event_id, "TIMER_ID_UNKNOWN", timer_id)
        schedule_decision_task(state)


def fire_timer(state: MutableState, timer: OpenTimer) -> None:
    state.add_event(events.TimerFired, timer.timer_id, timer.key)
    state.remove_item(timer)
    schedule_decision_task(state)
