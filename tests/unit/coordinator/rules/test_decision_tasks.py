import pytest

from perdure.coordinator.internal_messages import LoadWorkflow, TaskLost
from perdure.coordinator.rules.crash_attribution import DECIDER_LOST
from perdure.shared.protocol.decisions import CompleteWorkflowExecution, RecordMarker
from perdure.shared.protocol.messages import (
    AttemptResult,
    CancelAttempt,
    ClaimGranted,
    ClaimRequest,
    DecisionTaskResult,
)
from perdure.shared.protocol.requests import (
    AwaitResult,
    Cancel,
    ErrorCode,
    ReportDecision,
    RetryNow,
    Signal,
)
from perdure.shared.protocol.value_types import Status
from tests.unit.coordinator.rules.builder import start_idle_run, start_run

SIGNAL = Signal("signal", "w", "go")


def test_a_task_carries_the_events_since_the_previous_task_started():
    builder = start_run()
    first_task = builder.dispatch_decision_task()
    builder.apply(DecisionTaskResult(first_task.task_token, []), SIGNAL)
    task = builder.dispatch_decision_task()
    assert (len(first_task.events), len(task.events), task.started_event_id) == (3, 4, 7)
    assert task.last_decision_nonce == first_task.task_token.nonce


def test_a_lost_task_is_dispatched_unchanged_and_its_late_result_is_ignored():
    builder = start_run()
    lost_task = builder.dispatch_decision_task()
    builder.apply(TaskLost(lost_task.task_token), SIGNAL)
    task = builder.dispatch_decision_task()
    assert (task.started_event_id, task.events) == (lost_task.started_event_id, lost_task.events)
    assert builder.apply(DecisionTaskResult(lost_task.task_token, [RecordMarker("m")])).events == []


def test_failures_back_off_without_events_until_a_result_ends_the_stuck_status():
    builder = start_run()
    for delay_s in 1, 2, 4, 8, 16, 32, 60, 60:
        assert builder.fail_decision_task().events == []
        assert builder.advance(1_000 * delay_s - 1).enqueued_tasks == []
        assert builder.advance(1).enqueued_tasks
    assert builder.state.run.status is Status.STUCK
    builder.apply_decisions()
    assert builder.state.run.status is Status.RUNNING


def test_a_task_that_keeps_crashing_deciders_makes_the_run_stuck():
    builder = start_run()
    for _ in range(3):
        builder.advance(60_000)
        builder.apply(TaskLost(builder.dispatch_decision_task().task_token, True, True, True))
    assert builder.state.decision_task.latest_failure == DECIDER_LOST
    effects = builder.apply(LoadWorkflow("w", retry_stuck=True), AwaitResult("await", "w"))
    assert (effects.enqueued_tasks, effects.reply.failure) == ([], DECIDER_LOST)
    assert builder.apply(RetryNow("retry", "w")).enqueued_tasks


@pytest.mark.parametrize("request_", [SIGNAL, Cancel("cancel", "w")])
def test_a_close_that_missed_a_signal_or_cancel_is_discarded(request_):
    builder = start_run()
    task_token = builder.dispatch_decision_task().task_token
    builder.apply(request_)
    effects = builder.apply(DecisionTaskResult(task_token, [CompleteWorkflowExecution()]))
    assert effects.event_types == ["DecisionTaskDiscarded"]
    assert (
        builder.apply_decisions(CompleteWorkflowExecution()).events[-1].type
        == "WorkflowExecutionCompleted"
    )


def test_an_swf_task_starts_on_its_first_claim_and_times_out():
    builder = start_run(domain="shop", decision_timeout_ms=100)
    task_token = builder.dispatch_decision_task().task_token
    assert builder.history[-1].type == "DecisionTaskScheduled"
    effects = builder.apply(ClaimRequest(task_token, 1), ClaimRequest(task_token, 2))
    assert effects.messages == [ClaimGranted(task_token, 1, 3, 0), CancelAttempt(task_token)]
    builder.apply(AttemptResult(task_token, "deferred", 0))
    assert builder.state.assigned_count == 0
    assert builder.advance(101).event_types == ["DecisionTaskTimedOut", "DecisionTaskScheduled"]
    reply = builder.apply(ReportDecision("late", "w", task_token, [])).reply
    assert reply.error_code is ErrorCode.STALE_TASK_TOKEN


def test_an_swf_queue_override_lasts_until_a_task_times_out():
    builder = start_idle_run(domain="shop")
    builder.apply(SIGNAL)
    task_token = builder.dispatch_decision_task().task_token
    report = ReportDecision("report", "w", task_token, [], "context", "sticky", 100)
    completed = builder.apply(ClaimRequest(task_token, 1), report).events[-1]
    assert builder.state.run.swf.context_event_id == completed.id
    [task] = builder.apply(Signal("second", "w", "go")).enqueued_tasks
    assert builder.state.get_route(task).queue == "sticky"
    [task] = builder.advance(101).enqueued_tasks
    assert builder.state.get_route(task).queue == "default"
