import pytest

from perdure.shared.protocol.requests import ErrorCode, Terminate
from perdure.shared.protocol.value_types import ParentRef, RunSpec, SignalData, Status
from tests.unit.coordinator.rules.builder import StateBuilder, build_start, start_run

TERMINATE = Terminate("terminate", "w")


def test_a_start_takes_effect_once():
    effects = StateBuilder().apply(*[build_start(signal=SignalData("go"))] * 2)
    assert effects.event_types == [
        "WorkflowExecutionStarted",
        "WorkflowExecutionSignaled",
        "DecisionTaskScheduled",
    ]
    assert [reply.run_id for reply in effects.messages] == [effects.events[0].run_id] * 2


@pytest.mark.parametrize(
    ("if_exists", "is_closed", "error_code", "is_new_run"),
    [
        ("fail", False, ErrorCode.ALREADY_STARTED, False),
        ("fail", True, ErrorCode.ALREADY_STARTED, False),
        ("attach", False, None, False),
        ("attach", True, None, False),
        ("rerun", False, ErrorCode.ALREADY_STARTED, False),
        ("rerun", True, None, True),
    ],
)
def test_if_exists_decides_the_reply_when_the_id_is_in_use(
    if_exists, is_closed, error_code, is_new_run
):
    builder = start_run()
    if is_closed:
        builder.apply(TERMINATE)
    run_id = builder.state.run.run_id
    reply = builder.apply(build_start("second", if_exists=if_exists)).reply
    assert (reply.error_code, reply.run_id != run_id) == (error_code, is_new_run)


def test_a_start_with_a_signal_signals_only_an_open_run_of_the_same_type():
    builder, signal = start_run(), SignalData("go")
    effects = builder.apply(*[build_start("second", signal=signal)] * 2)
    assert effects.event_types == ["WorkflowExecutionSignaled"]
    other_type = build_start("third", workflow=RunSpec("refund"), signal=signal)
    assert builder.apply(other_type).reply.error_code is ErrorCode.ALREADY_STARTED


def test_late_duplicates_of_earlier_starts_begin_no_run():
    builder = StateBuilder()
    first, rejected, last = (build_start(name, if_exists="rerun") for name in "abc")
    replies = builder.apply(first, rejected).messages
    builder.apply(TERMINATE, last, Terminate("second terminate", "w"))
    effects = builder.apply(first, rejected)
    assert (effects.events, effects.messages) == ([], replies)


def test_a_start_that_waits_is_answered_with_the_outcome():
    builder = StateBuilder()
    assert builder.apply(build_start(wait=True)).messages == []
    assert builder.apply(TERMINATE).messages[0].outcome.status is Status.TERMINATED


def test_a_full_store_accepts_only_child_starts():
    builder = StateBuilder()
    builder.context.store_full_reason = "the store is full"
    assert builder.apply(build_start()).reply.error_code is ErrorCode.STORE_FULL
    assert builder.apply(build_start(parent=ParentRef("p", "run", 5))).reply.error_code is None


def test_an_invalid_id_or_priority_is_named_in_the_rejection():
    assert (
        "must not start with NUL" in StateBuilder("\0w").apply(build_start()).reply.failure.message
    )
    reply = StateBuilder().apply(build_start(workflow=RunSpec("order", priority=2**31))).reply
    assert (
        reply.failure.message == "priority must be from -2147483648 to 2147483647, got 2147483648"
    )


def test_a_fork_and_its_source_both_get_the_outcome_of_a_child_that_both_start():
    starts = [build_start(parent=ParentRef(name, "run", 5)) for name in ("fork", "source", "late")]
    builder = StateBuilder()
    builder.apply(*starts[:2])
    assert [request.workflow_id for request in builder.apply(TERMINATE).requests] == [
        "fork",
        "source",
    ]
    assert builder.apply(starts[2]).reply.outcome.status is Status.TERMINATED
