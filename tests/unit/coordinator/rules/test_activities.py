import pytest

from perdure import Failure
from perdure.coordinator.internal_messages import TaskLost
from perdure.shared.payloads.failures import encode_failure
from perdure.shared.protocol.decisions import (
    CompleteWorkflowExecution,
    ContinueAsNewWorkflowExecution,
    RequestCancelActivityTask,
    ScheduleActivityTask,
)
from perdure.shared.protocol.messages import AttemptProgress, AttemptResult, CancelAttempt
from perdure.shared.protocol.requests import ErrorCode, ReportActivity, Signal
from perdure.shared.protocol.state import AbandonedAttempt, ActivityState
from perdure.shared.protocol.value_types import ActivitySpec, FailureInfo, RetryPolicy, RunSpec
from tests.unit.coordinator.rules.builder import FAILURE, start_run


def fail_attempt(builder, task, failure=FAILURE):
    return builder.apply(AttemptResult(builder.dispatch_activity(task), "failed", 0, None, failure))


def decide_after_signal(builder, decision):
    builder.apply(Signal("signal", "w", "go"))
    return builder.apply_decisions(decision)


def test_scheduling_enqueues_the_task_and_rejects_an_activity_id_in_use():
    decision = ScheduleActivityTask("a", ActivitySpec("send"))
    effects = start_run().apply_decisions(decision, decision)
    assert effects.event_types[1:] == [
        "ActivityTaskScheduled",
        "ScheduleActivityTaskFailed",
        "DecisionTaskScheduled",
    ]
    assert effects.enqueued_tasks[0].state is ActivityState.QUEUED


def test_a_delayed_activity_is_enqueued_only_after_its_delay():
    builder = start_run()
    task = builder.schedule_activity(delay_ms=100)
    assert builder.advance(100).enqueued_tasks == []
    assert builder.advance(1).enqueued_tasks == [task]


def test_retries_back_off_and_appear_only_in_the_closing_event():
    builder = start_run()
    task = builder.schedule_activity(retry=RetryPolicy(4, 100, 3.0, 500))
    assert fail_attempt(builder, task).event_types == ["ActivityTaskStarted"]
    for delay_ms in 100, 300, 500:
        assert builder.advance(delay_ms).enqueued_tasks == []
        assert builder.advance(1).enqueued_tasks == [task]
        effects = fail_attempt(builder, task)
    assert effects.event_types == ["ActivityTaskFailed", "DecisionTaskScheduled"]
    assert effects.events[0].retried.attempts == 4


@pytest.mark.parametrize(
    ("options", "failure"),
    [
        ({"retry": RetryPolicy(never=("builtins.ValueError",))}, FAILURE),
        ({"idempotent": False}, FAILURE),
        ({}, FailureInfo("Declined", retryable=False)),
    ],
)
def test_a_failure_that_must_not_be_retried_closes_the_activity(options, failure):
    builder = start_run()
    effects = fail_attempt(builder, builder.schedule_activity(**options), failure)
    assert "ActivityTaskFailed" in effects.event_types


@pytest.mark.parametrize(
    ("members", "is_retried"),
    [
        ([KeyError()], False),
        ([Failure("declined"), ExceptionGroup("", [IndexError()])], False),
        ([KeyError(), ExceptionGroup("", [OSError()])], True),
    ],
)
def test_an_exception_group_is_retried_only_if_a_member_is_retryable(members, is_retried):
    builder = start_run()
    task = builder.schedule_activity(retry=RetryPolicy(never=("builtins.LookupError",)))
    effects = fail_attempt(builder, task, encode_failure(ExceptionGroup("", members)))
    assert ("ActivityTaskFailed" not in effects.event_types) is is_retried


def test_cancelling_closes_a_queued_activity_immediately():
    builder = start_run()
    builder.schedule_activity()
    effects = decide_after_signal(builder, RequestCancelActivityTask("a"))
    assert effects.event_types[1:3] == ["ActivityTaskCancelRequested", "ActivityTaskCanceled"]
    assert (
        builder.apply_decisions(RequestCancelActivityTask("a")).events[1].cause
        == "ACTIVITY_ID_UNKNOWN"
    )


@pytest.mark.parametrize("domain", [None, "shop"])
def test_cancelling_waits_for_the_worker_whose_result_may_win(domain):
    builder = start_run(domain=domain)
    task_token = builder.dispatch_activity(builder.schedule_activity())
    effects = decide_after_signal(builder, RequestCancelActivityTask("a"))
    assert CancelAttempt(task_token) in effects.messages
    assert effects.event_types[-1] == "ActivityTaskCancelRequested"
    effects = builder.apply(AttemptResult(task_token, "completed", 0))
    assert "ActivityTaskCompleted" in effects.event_types


def test_cancelling_closes_an_activity_that_no_poller_has_claimed():
    builder = start_run(domain="shop")
    builder.dispatch_activity(builder.schedule_activity(), is_poller=True)
    effects = decide_after_signal(builder, RequestCancelActivityTask("a"))
    assert "ActivityTaskCanceled" in effects.event_types


def time_out_attempt(domain=None, **options):
    builder = start_run(domain=domain)
    task = builder.schedule_activity(timeout_ms=100, **options)
    task_token = builder.dispatch_activity(task)
    builder.apply(AttemptProgress(task_token, 0))
    effects = builder.advance(101)
    assert effects.messages == [CancelAttempt(task_token, "timeout")]
    return builder, task, task_token, effects


@pytest.mark.parametrize("attempt_count", [1, 2])
@pytest.mark.parametrize("end", ["completed", "failed", "cancelled", "deferred", "lost"])
def test_a_timeout_takes_effect_only_when_its_attempt_has_ended(end, attempt_count):
    builder, task, task_token, effects = time_out_attempt(retry=RetryPolicy(attempt_count))
    assert effects.events == builder.advance(60_000).events == []
    assert (task.state, task.attempt) == (ActivityState.STARTED, 1)
    effects = builder.apply(AttemptProgress(task_token, 0))
    assert effects.messages == [CancelAttempt(task_token, "timeout")]
    report = ReportActivity("report", "w", task_token, "completed")
    assert builder.apply(report).reply.error_code is ErrorCode.STALE_TASK_TOKEN

    report = TaskLost(task_token, True) if end == "lost" else AttemptResult(task_token, end, 0)
    effects = builder.apply(report)
    assert builder.state.assigned_count == 0
    if attempt_count == 1:
        assert effects.event_types[0] == "ActivityTaskTimedOut"
    else:
        assert (effects.events, task.attempt, task.latest_failure.type) == ([], 2, "TimeoutError")
        assert (task.state, task.expired_timeout) == (ActivityState.DELAYED, None)


def test_an_swf_timeout_does_not_wait_for_its_attempt():
    builder, _, task_token, effects = time_out_attempt("shop", retry=RetryPolicy(1))
    assert effects.event_types[0] == "ActivityTaskTimedOut"
    assert builder.apply(AttemptResult(task_token, "completed", 0)).events == []
    assert builder.state.assigned_count == 0


def test_the_next_runs_activities_wait_for_an_attempt_of_the_closed_run():
    builder = start_run()
    task_token = builder.dispatch_activity(builder.schedule_activity())
    decide_after_signal(builder, ContinueAsNewWorkflowExecution(RunSpec("order")))
    task = builder.schedule_activity()
    assert task.state is ActivityState.READY
    assert builder.apply(AttemptResult(task_token, "cancelled", 0)).enqueued_tasks == [task]


def test_closing_the_run_abandons_a_dispatched_attempt():
    builder = start_run()
    task_token = builder.dispatch_activity(builder.schedule_activity())
    assert decide_after_signal(builder, CompleteWorkflowExecution()).messages == [
        CancelAttempt(task_token)
    ]
    assert [type(item) for item in builder.state.items.values()] == [AbandonedAttempt]
