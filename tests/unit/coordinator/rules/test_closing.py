import pytest

from perdure.shared.protocol import decisions
from perdure.shared.protocol.messages import DecisionTaskResult
from perdure.shared.protocol.requests import Cancel, Pause, Signal, Terminate
from perdure.shared.protocol.state import OpenChild
from perdure.shared.protocol.value_types import RunSpec, SignalData, Status
from tests.unit.coordinator.rules.builder import FAILURE, start_run


def build_child_decision(child_id, policy):
    return decisions.StartChildWorkflowExecution(child_id, RunSpec("ship"), None, policy)


@pytest.mark.parametrize(
    ("decision", "status"),
    [
        (decisions.CompleteWorkflowExecution(), Status.COMPLETED),
        (decisions.FailWorkflowExecution(FAILURE), Status.FAILED),
        (decisions.CancelWorkflowExecution(), Status.CANCELLED),
    ],
)
def test_a_close_decision_sets_the_status_and_removes_pending_items(decision, status):
    builder = start_run(timeout_ms=100)
    commit = builder.apply_decisions(decisions.StartTimer("t", 1), decision).commit
    assert (builder.state.outcome.status, builder.state.items) == (status, {})
    assert list(dict(commit.index_adds)) == [f"runs:status:{status}"]


def test_a_decision_result_that_arrives_after_termination_is_ignored():
    builder = start_run()
    result = DecisionTaskResult(builder.dispatch_decision_task().task_token, [])
    effects = builder.apply(Terminate("terminate", "w"), result)
    assert effects.event_types == ["WorkflowExecutionTerminated"]


@pytest.mark.parametrize(
    ("domain", "expected"),
    [(None, {"a": Terminate, "b": Cancel}), ("shop", dict.fromkeys("abc", Cancel))],
)
def test_termination_applies_each_childs_policy_or_the_swf_runs_policy(domain, expected):
    builder = start_run(domain=domain, child_policy="cancel")
    builder.apply_decisions(
        *map(build_child_decision, "abc", ["terminate", "cancel", "abandon"], strict=True)
    )
    requests = builder.apply(Terminate("terminate", "w")).requests
    assert {request.workflow_id: type(request) for request in requests} == expected


def test_an_swf_run_moves_to_its_domains_closed_indexes():
    commit = start_run(domain="shop").apply(Terminate("terminate", "w")).commit
    assert "runs:open:shop" in dict(commit.index_removes)
    assert {"runs:closed:shop", "runs:closing:shop"} < set(dict(commit.index_adds))


@pytest.mark.parametrize("domain", [None, "shop"])
def test_only_a_native_continuation_inherits_the_timeout_and_children(domain):
    builder = start_run(domain=domain, timeout_ms=100)
    builder.advance(60)
    spec = RunSpec("order", domain=domain, timeout_ms=100)
    builder.apply_decisions(
        build_child_decision("a", "abandon"), decisions.ContinueAsNewWorkflowExecution(spec)
    )
    inherits = domain is None
    assert bool(builder.state.find_item(OpenChild, "a")) is inherits
    assert (builder.advance(41).event_types == ["WorkflowExecutionTimedOut"]) is inherits


def test_continue_as_new_carries_over_signals_in_order_and_a_pause():
    builder = start_run()
    task_token = builder.dispatch_decision_task().task_token
    builder.apply(Signal("signal", "w", "unseen"), Pause("pause", "w"))
    decision = decisions.ContinueAsNewWorkflowExecution(
        RunSpec("order"), None, (SignalData("seen"),)
    )
    effects = builder.apply(DecisionTaskResult(task_token, [decision]))
    signals = [event for event in effects.events if event.type == "WorkflowExecutionSignaled"]
    assert [signal.signal_name for signal in signals] == ["seen", "unseen"]
    assert (builder.state.run.status, effects.enqueued_tasks) == (Status.PAUSED, [])
