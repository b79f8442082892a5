from perdure.shared.protocol.decisions import CancelTimer, StartTimer
from tests.unit.coordinator.rules.builder import start_run


def test_a_timer_fires_once_and_never_early():
    builder = start_run()
    builder.apply_decisions(StartTimer("t", 100))
    builder.reload_state()
    assert builder.advance(100).events == []
    assert builder.advance(1).event_types == ["TimerFired", "DecisionTaskScheduled"]
    assert builder.advance(1_000).events == []


def test_a_cancelled_timer_does_not_fire():
    builder = start_run()
    assert (
        builder.apply_decisions(StartTimer("t", 100), CancelTimer("t")).event_types[-1]
        == "TimerCanceled"
    )
    assert builder.advance(1_000).events == []


def test_cancelling_a_timer_that_has_fired_fails():
    builder = start_run()
    builder.apply_decisions(StartTimer("t", 0))
    builder.advance(1)
    assert builder.apply_decisions(CancelTimer("t")).events[1].cause == "TIMER_ID_UNKNOWN"


def test_a_timer_id_in_use_is_rejected():
    effects = start_run().apply_decisions(StartTimer("t", 100), StartTimer("t", 200))
    assert effects.event_types[1:] == ["TimerStarted", "StartTimerFailed", "DecisionTaskScheduled"]
