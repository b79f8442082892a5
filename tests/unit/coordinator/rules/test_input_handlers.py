from typing import get_args

from perdure.coordinator.internal_messages import LoadWorkflow, PrefetchedFork, TaskLost
from perdure.coordinator.rules import input_handlers
from perdure.shared.protocol import limits
from perdure.shared.protocol.decisions import StartTimer
from perdure.shared.protocol.messages import CapacityAvailable, OutboxAck, OutboxBatch
from perdure.shared.protocol.requests import (
    AnyRequest,
    ErrorCode,
    Fork,
    Signal,
    Terminate,
)
from perdure.shared.protocol.value_types import TaskToken
from tests.unit.coordinator.rules.builder import build_start, start_run

SIGNAL = Signal("signal", "w", "go")


def test_every_request_type_has_a_handler():
    # The prefetcher replaces each `Fork`.
    expected = {*get_args(AnyRequest.__value__), PrefetchedFork} - {Fork}
    assert set(input_handlers._REQUEST_HANDLERS) == expected


def test_each_input_is_routed_to_its_workflow():
    inputs = [
        SIGNAL,
        LoadWorkflow("w"),
        TaskLost(TaskToken("w", 0, 1)),
        OutboxBatch("other", "w", []),
        OutboxAck("w", "other", []),
    ]
    assert set(map(input_handlers.get_workflow_id, inputs)) == {"w"}
    assert input_handlers.get_workflow_id(CapacityAvailable()) is None


def test_a_late_duplicate_of_a_request_to_a_closed_run_does_not_reach_the_next_run():
    builder = start_run()
    builder.apply(Terminate("terminate", "w"), SIGNAL, build_start("rerun", if_exists="rerun"))
    effects = builder.apply(SIGNAL)
    assert (effects.events, effects.reply.error_code) == ([], ErrorCode.CLOSED)


def test_an_outbox_batch_is_acknowledged_only_up_to_a_request_over_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PENDING_SIGNALS", 1)
    batch = OutboxBatch("other", "w", [SIGNAL, Signal("2", "w", "go"), Terminate("3", "w")])
    builder = start_run()
    [ack] = builder.apply(batch).messages
    assert [reply.request_id for reply in ack.replies] == ["signal"]
    assert builder.state.is_open


def test_deadlines_are_handled_in_order_up_to_the_limit():
    builder = start_run()
    builder.apply_decisions(
        *(StartTimer(str(duration_ms), duration_ms) for duration_ms in (3, 1, 2, 99))
    )
    builder.context.now_ms += 10
    assert [input_handlers.apply_deadlines(builder.state, 2) for _ in range(3)] == [2, 1, 0]
    events = builder.commit().events
    assert [event.timer_id for event in events if event.type == "TimerFired"] == ["1", "2", "3"]
