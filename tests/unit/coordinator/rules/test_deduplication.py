import pytest

from perdure.coordinator.cluster.shard import ShardClock
from perdure.coordinator.internal_messages import ExpireRecord
from perdure.shared.protocol.messages import OutboxBatch
from perdure.shared.protocol.requests import LIFETIME_TICKS, ErrorCode, RequestExpired, Signal
from perdure.shared.protocol.value_types import ParentRef
from tests.unit.coordinator.rules.builder import StateBuilder, build_start, start_run


def set_tick(builder, tick):
    builder.context.get_clock = lambda _: ShardClock(tick)


def build_outbox_batch(run_id, tick=0):
    signal = Signal("source-run.5", "w", "go", external=ParentRef("sender", run_id, 5))
    return OutboxBatch("sender", "w", [signal], tick)


def test_a_copy_is_applied_only_within_its_lifetime():
    builder = start_run()
    set_tick(builder, LIFETIME_TICKS + 1)
    effects = builder.apply(Signal("old", "w", "go", tick=0), build_outbox_batch("source-run"))
    assert (effects.events, effects.messages) == ([], [RequestExpired("old", LIFETIME_TICKS + 1)])
    assert len(builder.apply(Signal("new", "w", "go", tick=1)).events) == 1


@pytest.mark.parametrize("copy_tick", [5, None], ids=["swf_retry", "release_0_1_0"])
def test_a_copy_with_a_later_tick_extends_its_record(copy_tick):
    builder = StateBuilder()
    builder.apply(Signal("signal", "w", "go", tick=0), build_start())
    set_tick(builder, 5)
    builder.apply(Signal("signal", "w", "go", tick=copy_tick))
    builder.apply(ExpireRecord(0, "signal", "w"))
    assert builder.state.get_saved_reply("signal").error_code is ErrorCode.NOT_FOUND
    builder.apply(ExpireRecord(5, "signal", "w"))
    assert builder.state.get_saved_reply("signal") is None


def test_a_rejection_of_a_runs_request_does_not_apply_to_its_fork():
    builder = StateBuilder()
    builder.apply(build_outbox_batch("source-run"), build_start())
    for run_id, event_count in ("source-run", 0), ("fork", 1), ("second-fork", 0):
        assert len(builder.apply(build_outbox_batch(run_id)).events) == event_count
    assert builder.state.get_saved_reply("source-run.5").saved_tick is None
