import pytest

from perdure.coordinator.rules.decision_handlers import find_exceeded_limit
from perdure.shared.protocol import decisions, keys, limits
from perdure.shared.protocol.value_types import ActivitySpec, RunSpec, Status
from tests.unit.coordinator.rules.builder import FAILURE, start_run

COMPLETE = decisions.CompleteWorkflowExecution()


def test_each_decision_adds_one_event_and_none_follows_a_close():
    marker = decisions.RecordMarker("m")
    effects = start_run().apply_decisions(marker, decisions.StartTimer("t", 1), COMPLETE, marker)
    completed, *events = effects.events
    assert effects.event_types[1:] == [
        "MarkerRecorded",
        "TimerStarted",
        "WorkflowExecutionCompleted",
    ]
    assert {event.decision_task_completed_event_id for event in events} == {completed.id}


def test_setting_tags_moves_the_run_between_tag_indexes():
    commit = start_run(tags=("old",)).apply_decisions(decisions.SetTags(("new",))).commit
    assert [key for key, _ in commit.index_removes if key != keys.BUSY_INDEX] == ["runs:tag:old"]
    assert "runs:tag:new" in dict(commit.index_adds)


@pytest.mark.parametrize(
    "decision",
    [
        decisions.ScheduleActivityTask("a", ActivitySpec("send")),
        decisions.ScheduleLambdaFunction("f", "name"),
        decisions.StartChildWorkflowExecution("child", RunSpec("order")),
        decisions.FailWorkflowExecution(FAILURE),
        decisions.CancelWorkflowExecution(),
        decisions.ContinueAsNewWorkflowExecution(RunSpec("order")),
        COMPLETE,
    ],
)
def test_a_rejected_decision_adds_its_failure_event(decision):
    effects = start_run(domain="shop").apply_decisions(decisions.RejectDecision(decision, "CAUSE"))
    assert effects.event_types[1:] == [f"{type(decision).__name__}Failed", "DecisionTaskScheduled"]
    assert effects.events[1].cause == "CAUSE"


@pytest.mark.parametrize(("domain", "status"), [(None, Status.COMPLETED), ("shop", Status.RUNNING)])
def test_only_swf_rejects_a_close_after_a_decision_that_failed(domain, status):
    builder = start_run(domain=domain)
    builder.apply_decisions(decisions.CancelTimer("unknown"), COMPLETE)
    assert builder.state.run.status is status


@pytest.mark.parametrize("limit", ["MAX_HISTORY_EVENTS", "MAX_OPEN_TASKS"])
def test_a_run_at_a_limit_can_still_close(limit, monkeypatch):
    state = start_run().state
    monkeypatch.setattr(limits, limit, 1)
    timers = [decisions.StartTimer(timer_id, 1) for timer_id in "ab"]
    assert "its limit of 1 " in find_exceeded_limit(state, timers)
    assert find_exceeded_limit(state, [COMPLETE]) is None
