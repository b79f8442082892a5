import pytest

from perdure.coordinator.internal_messages import LoadWorkflow
from perdure.shared.protocol.decisions import (
    CompleteWorkflowExecution,
    ContinueAsNewWorkflowExecution,
    FailWorkflowExecution,
)
from perdure.shared.protocol.messages import AttemptResult
from perdure.shared.protocol.requests import ErrorCode, Pause, Resume, RetryNow, Signal
from perdure.shared.protocol.state import ActivityState
from perdure.shared.protocol.value_types import Status
from tests.unit.coordinator.rules.builder import FAILURE, start_run

PAUSE, RESUME = Pause("pause", "w"), Resume("resume", "w")


def test_a_paused_run_enqueues_nothing_until_it_resumes():
    builder = start_run()
    task = builder.schedule_activity()
    builder.apply(PAUSE, Signal("signal", "w", "go"))
    assert (task.state, builder.state.queued_count) == (ActivityState.READY, 0)
    assert builder.apply(RESUME).enqueued_tasks == [task, builder.state.decision_task]


def test_a_dispatched_attempt_finishes_while_the_run_is_paused():
    builder = start_run()
    task_token = builder.dispatch_activity(builder.schedule_activity())
    effects = builder.apply(PAUSE, AttemptResult(task_token, "completed", 0))
    assert "ActivityTaskCompleted" in effects.event_types
    assert effects.enqueued_tasks == []


def test_a_duplicate_pause_does_not_undo_a_resume():
    builder = start_run()
    effects = builder.apply(PAUSE, RESUME, PAUSE)
    assert effects.event_types == ["WorkflowExecutionPaused", "WorkflowExecutionResumed"]


def test_a_stuck_run_is_stuck_again_after_resuming():
    builder = start_run()
    builder.fail_decision_task()
    builder.apply(PAUSE, RESUME)
    assert builder.state.run.status is Status.STUCK


def test_an_swf_run_cannot_be_paused():
    assert start_run(domain="shop").apply(PAUSE).reply.error_code is ErrorCode.INVALID


def test_retry_now_ends_a_backoff_but_not_a_start_delay():
    builder = start_run()
    task = builder.schedule_activity(delay_ms=100)
    assert builder.apply(RetryNow("1", "w")).enqueued_tasks == []
    builder.advance(101)
    builder.apply(AttemptResult(builder.dispatch_activity(task), "failed", 0, None, FAILURE))
    assert builder.apply(RetryNow("2", "w", "unknown")).reply.error_code is ErrorCode.INVALID
    assert builder.apply(RetryNow("3", "w", "a")).enqueued_tasks == [task]


def test_a_failed_decision_task_is_retried_on_request_or_for_a_new_decider():
    builder = start_run()
    for message in RetryNow("1", "w"), LoadWorkflow("w", retry_stuck=True):
        builder.fail_decision_task()
        assert builder.apply(message).enqueued_tasks == [builder.state.decision_task]


@pytest.mark.parametrize(
    ("decision", "error_code"),
    [(CompleteWorkflowExecution("1"), None), (FailWorkflowExecution(FAILURE), ErrorCode.CLOSED)],
)
def test_retry_now_is_an_error_only_if_the_run_ended_without_completing(decision, error_code):
    builder = start_run()
    builder.apply_decisions(decision)
    assert builder.apply(RetryNow("1", "w")).reply.error_code is error_code


def test_a_chain_id_extends_a_pinned_request_to_a_continuation():
    builder = start_run()
    first_run_id, spec = builder.state.run.run_id, builder.state.run.workflow
    builder.apply_decisions(ContinueAsNewWorkflowExecution(spec))
    for index, (chain_id, error_code) in enumerate(
        [(None, ErrorCode.NOT_FOUND), ("other", ErrorCode.NOT_FOUND), ("start", None)]
    ):
        request = Pause(str(index), "w", first_run_id, chain_id=chain_id)
        assert builder.apply(request).reply.error_code is error_code


def test_retry_now_records_its_actor_only_if_it_ends_a_backoff():
    builder = start_run()
    effects = builder.apply(RetryNow("1", "w", actor="ada"))
    assert (effects.reply.is_no_op, effects.events) == (True, [])
    builder.fail_decision_task()
    effects = builder.apply(RetryNow("2", "w", actor="ada"))
    assert (effects.reply.is_no_op, effects.events[0].actor) == (False, "ada")
