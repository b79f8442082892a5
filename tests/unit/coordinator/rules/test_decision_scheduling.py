from perdure.coordinator.rules import decision_scheduling
from perdure.shared.protocol.messages import DecisionTaskResult
from perdure.shared.protocol.requests import Update
from tests.unit.coordinator.rules.builder import start_idle_run, start_run


def schedule_twice(builder):
    decision_scheduling.schedule_decision_task(builder.state)
    decision_scheduling.schedule_decision_task(builder.state)
    return builder.commit()


def test_an_idle_run_gets_one_task():
    effects = schedule_twice(start_idle_run())
    assert (effects.event_types, len(effects.enqueued_tasks)) == (["DecisionTaskScheduled"], 1)


def test_one_task_waits_behind_a_started_task():
    builder = start_run()
    task_token = builder.dispatch_decision_task().task_token
    effects = schedule_twice(builder)
    assert (effects.event_types, effects.enqueued_tasks) == (["DecisionTaskScheduled"], [])
    [next_task] = builder.apply(DecisionTaskResult(task_token, [])).enqueued_tasks
    assert next_task.scheduled_event_id == effects.events[0].id


def test_a_queued_speculative_task_becomes_a_regular_task():
    builder = start_idle_run()
    assert builder.apply(Update("update", "w", "add")).events == []
    assert schedule_twice(builder).event_types == ["DecisionTaskScheduled"]
    assert not builder.dispatch_decision_task().speculative


def test_a_dispatched_speculative_task_writes_its_reserved_events_first():
    builder = start_idle_run()
    builder.apply(Update("update", "w", "add"))
    task = builder.dispatch_decision_task()
    _, started, scheduled = schedule_twice(builder).events
    assert (started.type, started.id) == ("DecisionTaskStarted", task.started_event_id)
    assert scheduled.type == "DecisionTaskScheduled"


def test_a_delayed_start_waits_unless_the_delay_is_cancelled():
    builder = start_run(delay_ms=100)
    assert builder.advance(100).enqueued_tasks == []
    assert len(builder.advance(1).enqueued_tasks) == 1

    builder = start_run(delay_ms=100)
    decision_scheduling.cancel_delay(builder.state)
    assert len(builder.commit().enqueued_tasks) == 1
