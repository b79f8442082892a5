import pytest

from perdure.shared.protocol.decisions import ContinueAsNewWorkflowExecution
from perdure.shared.protocol.requests import ErrorCode, Pause, Query, Signal
from perdure.shared.protocol.value_types import RunSpec
from tests.unit.coordinator.rules.builder import FAILURE, StateBuilder, start_idle_run, start_run

QUERY, SIGNAL = Query("query", "w", "total"), Signal("signal", "w", "go")


def test_a_query_of_an_idle_run_is_dispatched_immediately_and_writes_nothing():
    builder = start_idle_run()
    assert builder.apply(QUERY).commit.puts == []
    [task] = builder.context.query_tasks
    assert (task.query, task.reply_to, task.started_event_id) == (QUERY, "client", 3)


def test_a_query_waits_for_the_decision_of_an_earlier_signal():
    builder = start_idle_run()
    builder.apply(SIGNAL, QUERY)
    assert builder.context.query_tasks == []
    builder.apply_decisions()
    assert [task.started_event_id for task in builder.context.query_tasks] == [7]


def test_a_query_waits_for_the_first_decision_after_continue_as_new():
    builder = start_run()
    builder.apply(QUERY)
    builder.apply_decisions(ContinueAsNewWorkflowExecution(RunSpec("order")))
    assert builder.context.query_tasks == []
    builder.apply_decisions()
    assert [task.run_id for task in builder.context.query_tasks] == [builder.state.run.run_id]


def test_a_waiting_query_is_released_by_a_pause_or_a_failure():
    builder = start_idle_run()
    builder.apply(SIGNAL, QUERY, Pause("pause", "w"))
    assert len(builder.context.query_tasks) == 1

    builder = start_run()
    builder.apply(QUERY)
    reply = builder.fail_decision_task().reply
    assert (reply.error_code, reply.failure) == (ErrorCode.STUCK, FAILURE)


@pytest.mark.parametrize(
    ("builder", "error_code"),
    [
        (StateBuilder(), ErrorCode.NOT_FOUND),
        (start_idle_run(domain="shop"), ErrorCode.INVALID),
        (start_run(delay_ms=100), ErrorCode.INVALID),
    ],
)
def test_a_query_that_no_decider_could_answer_is_rejected(builder, error_code):
    assert builder.apply(QUERY).reply.error_code is error_code
