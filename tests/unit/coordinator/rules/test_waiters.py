from perdure.coordinator.state.mutable_state import WAITER_TIMEOUT_MS
from perdure.shared.protocol.decisions import CompleteWorkflowExecution
from perdure.shared.protocol.messages import AttemptResult
from perdure.shared.protocol.requests import (
    AwaitResult,
    ErrorCode,
    RequestAck,
    SubscribeToCompletion,
    Terminate,
)
from perdure.shared.protocol.value_types import Outcome, ParentRef, Status
from tests.unit.coordinator.rules.builder import StateBuilder, start_run

AWAIT, OUTCOME = AwaitResult("await", "w"), Outcome(Status.COMPLETED, "7")
SUBSCRIBE = SubscribeToCompletion("subscribe", "w", ParentRef("other", "run", 5))


def test_a_waiter_gets_the_outcome_whether_it_arrives_before_or_after_the_close():
    builder = start_run()
    assert builder.apply(AWAIT).messages == [RequestAck("await", builder.state.run.run_id, 0)]
    assert builder.apply_decisions(CompleteWorkflowExecution("7")).reply.outcome == OUTCOME
    assert builder.apply(AWAIT).reply.outcome == OUTCOME


def test_waiting_for_another_run_requests_a_lookup():
    builder, request = start_run(), AwaitResult("await", "w", "earlier run")
    assert builder.apply(request).messages == []
    assert builder.context.past_run_lookups == [("client", request)]


def test_waiting_for_a_stuck_run_retries_it_if_a_decider_serves_it():
    builder = start_run()
    builder.fail_decision_task()
    assert len(builder.apply(AWAIT).enqueued_tasks) == 1
    assert builder.fail_decision_task().reply.error_code is ErrorCode.STUCK
    builder.live_builds = []
    assert builder.apply(AWAIT).reply.error_code is ErrorCode.STUCK


def test_waiters_that_stopped_resending_are_pruned():
    builder = start_run()
    builder.apply(*(AwaitResult(str(number), "w") for number in range(16)))
    builder.advance(WAITER_TIMEOUT_MS)
    builder.apply(AWAIT)
    assert list(builder.state.waiters) == ["await"]


def test_a_subscriber_is_notified_once_and_a_late_one_gets_the_outcome():
    assert StateBuilder().apply(SUBSCRIBE).reply.error_code is ErrorCode.NOT_FOUND
    builder = start_run()
    builder.apply(SUBSCRIBE, SUBSCRIBE)
    [notification] = builder.apply_decisions(CompleteWorkflowExecution("7")).requests
    assert (notification.workflow_id, notification.outcome) == ("other", OUTCOME)
    assert builder.apply(SUBSCRIBE).reply.outcome == OUTCOME


def test_a_late_subscriber_gets_no_outcome_while_an_attempt_of_the_closed_run_may_be_running():
    builder = start_run()
    task_token = builder.dispatch_activity(builder.schedule_activity())
    builder.apply(Terminate("terminate", "w"))
    assert builder.apply(SUBSCRIBE).messages == []
    builder.apply(AttemptResult(task_token, "cancelled", 0))
    assert builder.apply(SUBSCRIBE).reply.outcome.status is Status.TERMINATED
