import pytest
from msgspec.structs import replace

from perdure.shared.protocol import decisions
from perdure.shared.protocol.messages import OutboxAck
from perdure.shared.protocol.requests import CompletionNotification, ErrorCode, Reply, Signal
from perdure.shared.protocol.value_types import Outcome, RunSpec, Status
from tests.unit.coordinator.rules.builder import start_run

START_CHILD = decisions.StartChildWorkflowExecution("child", RunSpec("ship"))
SIGNAL = decisions.SignalExternalWorkflowExecution("child", "go")
CANCEL = decisions.RequestCancelExternalWorkflowExecution("child")
AWAIT = decisions.AwaitExternalWorkflowExecution("child")


def build_ack(request, **fields):
    return OutboxAck("w", "child", [Reply(request.request_id, "child run", **fields)])


def build_notification(start, status=Status.COMPLETED):
    return CompletionNotification(
        "closed", "w", start.parent, "child", "child run", Outcome(status)
    )


def list_child_events(effects):
    return [
        name.removeprefix("ChildWorkflowExecution")
        for name in effects.event_types
        if "Child" in name
    ]


@pytest.mark.parametrize(
    ("status", "suffix"),
    [
        (Status.COMPLETED, "Completed"),
        (Status.FAILED, "Failed"),
        (Status.CANCELLED, "Canceled"),
        (Status.TERMINATED, "Terminated"),
        (Status.TIMED_OUT, "TimedOut"),
    ],
)
@pytest.mark.parametrize("order", [1, -1], ids=["reply first", "notification first"])
def test_a_childs_start_and_close_are_recorded_once_and_in_order(status, suffix, order):
    builder = start_run()
    [start] = builder.apply_decisions(START_CHILD).requests
    inputs = [build_ack(start), build_notification(start, status)][::order]
    assert list_child_events(builder.apply(*inputs, *inputs)) == ["Started", suffix]
    assert builder.state.outbox.entries == {}


@pytest.mark.parametrize(
    ("decision", "reply_fields", "event_type"),
    [
        (
            START_CHILD,
            {"error_code": ErrorCode.ALREADY_STARTED},
            "StartChildWorkflowExecutionFailed",
        ),
        (SIGNAL, {}, "ExternalWorkflowExecutionSignaled"),
        (SIGNAL, {"error_code": ErrorCode.CLOSED}, "SignalExternalWorkflowExecutionFailed"),
        (CANCEL, {}, "ExternalWorkflowExecutionCancelRequested"),
        (CANCEL, {"error_code": ErrorCode.CLOSED}, "RequestCancelExternalWorkflowExecutionFailed"),
        (AWAIT, {"outcome": Outcome(Status.COMPLETED)}, "ChildWorkflowExecutionCompleted"),
        (AWAIT, {"error_code": ErrorCode.NOT_FOUND}, "AwaitExternalWorkflowExecutionFailed"),
    ],
)
def test_a_reply_resolves_its_initiated_event(decision, reply_fields, event_type):
    builder = start_run()
    initiated = builder.apply_decisions(decision)
    effects = builder.apply(build_ack(initiated.requests[0], **reply_fields))
    assert effects.event_types == [event_type, "DecisionTaskScheduled"]
    assert effects.events[0].initiated_event_id == initiated.events[-1].id


def test_an_ack_that_skips_an_earlier_request_is_ignored():
    builder = start_run()
    _, signal = builder.apply_decisions(START_CHILD, SIGNAL).requests
    assert builder.apply(build_ack(signal)).events == []


def test_a_previous_runs_child_adds_no_events_to_the_continuation():
    builder = start_run()
    continuation = decisions.ContinueAsNewWorkflowExecution(RunSpec("order"))
    [start] = builder.apply_decisions(START_CHILD, continuation).requests
    assert builder.apply(build_ack(start), build_notification(start)).events == []


@pytest.mark.parametrize("domain", [None, "shop"])
def test_only_a_native_cancel_is_restricted_to_the_runs_own_child(domain):
    start, cancel = start_run(domain=domain).apply_decisions(START_CHILD, CANCEL).requests
    assert cancel.start_request_id == (None if domain else start.request_id)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("closed_index", [0, 1, 2])
def test_of_several_children_with_one_id_a_cancel_reaches_the_oldest_open_one(
    closed_index, reloads
):
    builder = start_run()
    starts = builder.apply_decisions(START_CHILD, START_CHILD, START_CHILD).requests
    builder.apply(build_notification(starts.pop(closed_index)))
    if reloads:
        builder.reload_state()
    [cancel] = builder.apply_decisions(CANCEL).requests
    assert cancel.start_request_id == starts[0].request_id


@pytest.mark.parametrize("ignores_start", [False, True])
@pytest.mark.parametrize("later_decision", ["none", "started", "completed"])
def test_a_childs_start_is_decided_on_unless_no_code_can_wait_for_it(ignores_start, later_decision):
    builder = start_run()
    [start] = builder.apply_decisions(replace(START_CHILD, ignores_start=ignores_start)).requests
    if later_decision != "none":
        builder.apply(Signal("request", "w", "go"))
    if later_decision == "completed":
        builder.apply_decisions()
    builder.apply(build_ack(start))
    is_skipped = ignores_start and later_decision == "none"
    assert (builder.state.decision_task is None) == is_skipped
