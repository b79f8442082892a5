import pytest

from perdure.shared.protocol import limits
from perdure.shared.protocol.decisions import CompleteWorkflowExecution
from perdure.shared.protocol.messages import DecisionTaskResult
from perdure.shared.protocol.requests import Cancel, ErrorCode, Signal
from tests.unit.coordinator.rules.builder import start_idle_run, start_run


def build_signal(request_id):
    return Signal(request_id, "w", "go", "[1]")


def test_a_signal_is_recorded_once_and_schedules_a_decision_task():
    effects = start_idle_run().apply(build_signal("1"), build_signal("1"))
    assert effects.event_types == ["WorkflowExecutionSignaled", "DecisionTaskScheduled"]
    assert effects.messages[0] == effects.messages[1]


@pytest.mark.parametrize("limit", ["MAX_PENDING_SIGNALS", "MAX_PENDING_SIGNAL_BYTES"])
def test_signals_are_rejected_at_a_limit_until_a_decision_has_seen_them(limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    builder = start_run()
    task_token = builder.dispatch_decision_task().task_token
    builder.apply(build_signal("1"), DecisionTaskResult(task_token, []))
    assert builder.apply(build_signal("2")).reply.error_code is ErrorCode.OVER_LIMIT
    builder.apply_decisions()
    assert builder.apply(build_signal("3")).reply.error_code is None


def test_signals_are_deferred_while_a_discarded_close_is_decided_again():
    builder = start_run()
    task_token = builder.dispatch_decision_task().task_token
    builder.apply(build_signal("1"), DecisionTaskResult(task_token, [CompleteWorkflowExecution()]))
    builder.dispatch_decision_task()
    assert builder.apply(build_signal("2")).events == []
    assert builder.state.deferred_inputs == [("client", build_signal("2"))]


@pytest.mark.parametrize(("domain", "event_count"), [(None, 1), ("shop", 2)])
def test_only_swf_records_a_second_cancel_request(domain, event_count):
    effects = start_run(domain=domain).apply(Cancel("1", "w"), Cancel("2", "w"))
    assert effects.event_types == ["WorkflowExecutionCancelRequested"] * event_count


def test_a_cancel_request_ends_a_start_delay():
    assert len(start_run(delay_ms=100).apply(Cancel("1", "w")).enqueued_tasks) == 1
