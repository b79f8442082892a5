from perdure.coordinator.rules.reusable_results import collect_results, hash_call
from perdure.shared.protocol import decisions, events
from perdure.shared.protocol.value_types import ActivitySpec, RunRef, RunSpec
from tests.unit.coordinator.rules.builder import StateBuilder, build_start, prefetch_fork

ACTIVITY, CHILD = ActivitySpec("send"), RunSpec("ship")


def build_fork(later_events):
    fork = StateBuilder()
    source = StateBuilder("source")
    source.apply(build_start())
    fork.apply(prefetch_fork(source, "w", 2))
    collect_results(fork.state, later_events, {})
    fork.commit()
    return fork


def test_the_hash_covers_the_type_name_version_and_input_but_no_other_option():
    assert hash_call(ActivitySpec("send", priority=1), "[1]") == hash_call(ACTIVITY, "[1]")
    specs = ACTIVITY, ActivitySpec("ship"), ActivitySpec("send", "2"), RunSpec("send")
    assert len({hash_call(spec, input) for spec in specs for input in ("[1]", "[2]")}) == 8


def test_the_hash_ignores_which_validators_the_input_passed():
    checked = '[{"$py":"unset","fields":{},"passed":["check_coupon"],"value":"FALL"}]'
    assert hash_call(ACTIVITY, checked) == hash_call(ACTIVITY, '["FALL"]')


def test_equal_calls_reuse_each_result_once_and_in_order():
    fork = build_fork(
        [
            events.ActivityTaskScheduled(5, 0, 4, "a", ACTIVITY),
            events.ActivityTaskScheduled(6, 0, 4, "b", ACTIVITY),
            events.ActivityTaskCompleted(7, 0, 5, 0, "first"),
            events.ActivityTaskCompleted(8, 0, 6, 0, "second"),
        ]
    )
    results = []
    for activity_id in "abc":
        effects = fork.apply_decisions(decisions.ScheduleActivityTask(activity_id, ACTIVITY))
        results.append(getattr(effects.events[-2], "result", None))
    assert results == ["first", "second", None]


def test_a_completed_child_is_reused_and_an_unfinished_one_is_rerun():
    fork = build_fork(
        [
            events.StartChildWorkflowExecutionInitiated(5, 0, 4, "a", CHILD, "[1]"),
            events.StartChildWorkflowExecutionInitiated(6, 0, 4, "b", CHILD, "[2]"),
            events.ChildWorkflowExecutionStarted(7, 0, 6, RunRef("b", "run")),
            events.ChildWorkflowExecutionCompleted(8, 0, 5, 0, RunRef("a", "run"), "7"),
        ]
    )
    effects = fork.apply_decisions(
        decisions.StartChildWorkflowExecution("a", CHILD, "[1]"),
        decisions.StartChildWorkflowExecution("b", CHILD, "[2]"),
    )
    assert effects.events[3].result == "7"
    assert [(start.workflow_id, start.if_exists) for start in effects.requests] == [("b", "rerun")]
