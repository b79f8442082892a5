import pytest

from perdure.coordinator.internal_messages import TaskLost
from perdure.shared.protocol import limits
from perdure.shared.protocol.decisions import CompleteWorkflowExecution, WriteStream
from perdure.shared.protocol.messages import (
    AppendToStreams,
    AttemptResult,
    CancelAttempt,
    DecisionTaskResult,
    StreamAck,
    TaskRejected,
)
from perdure.shared.protocol.requests import DeleteRun, Signal, Terminate
from perdure.shared.protocol.streams import StreamChunk, StreamDiscard, decode_discard
from perdure.shared.protocol.value_types import FailureInfo, Status
from tests.unit.coordinator.rules.builder import FAILURE, start_run


def build_chunk(name="tokens", size_bytes=1):
    return StreamChunk(name, "1", 1, size_bytes)


def start_writer(**options):
    builder = start_run()
    task_token = builder.dispatch_activity(builder.schedule_activity(**options))
    builder.apply(AppendToStreams(task_token, 1, [build_chunk()]))
    return builder, task_token


def list_discards(effects):
    logs = [entries for key, _, entries in effects.commit.appends if key.startswith("discards:")]
    return [decode_discard(entry) for entries in logs for entry in entries]


def test_duplicate_batch_is_acknowledged_and_not_appended_after_a_reload():
    builder, task_token = start_writer()
    builder.reload_state()
    effects = builder.apply(AppendToStreams(task_token, 1, [build_chunk()]))
    assert effects.messages == [StreamAck(task_token.nonce, 1, False)]
    assert effects.commit.appends == []


@pytest.mark.parametrize(
    ("build_input", "expected"),
    [
        (lambda token: AttemptResult(token, "completed", 0), []),
        (lambda token: AttemptResult(token, "failed", 0, None, FAILURE), [StreamDiscard(0)]),
        (
            lambda token: AttemptResult(
                token, "failed", 0, None, FailureInfo("E", retryable=False)
            ),
            [StreamDiscard(0)],
        ),
        (lambda token: AttemptResult(token, "cancelled", 0), [StreamDiscard(0)]),  # a shutdown
        (TaskLost, [StreamDiscard(0)]),
        (TaskRejected, [StreamDiscard(0)]),
        (lambda _: Terminate("terminate", "w"), [StreamDiscard(0, is_conditional=True)]),
    ],
)
def test_end_of_an_attempt_decides_on_its_items_and_rejects_later_ones(build_input, expected):
    builder, task_token = start_writer()
    assert list_discards(builder.apply(build_input(task_token))) == expected
    effects = builder.apply(AppendToStreams(task_token, 2, [build_chunk()]))
    assert effects.messages == [StreamAck(task_token.nonce, 2, True)]
    assert effects.commit.appends == []


def test_final_timeout_discards_the_items():
    builder, task_token = start_writer(total_timeout_ms=1_000)
    builder.advance(10_000)
    effects = builder.apply(AttemptResult(task_token, "completed", 0))
    assert "ActivityTaskTimedOut" in effects.event_types
    assert list_discards(effects) == [StreamDiscard(0)]


def test_gap_after_a_store_rollback_retries_the_attempt():
    builder, task_token = start_writer()
    effects = builder.apply(AppendToStreams(task_token, 3, [build_chunk()]))
    assert list_discards(effects) == [StreamDiscard(0)]
    assert effects.messages == [CancelAttempt(task_token), StreamAck(task_token.nonce, 3, True)]
    assert builder.state.items[task_token.task_key].attempt == 2


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([build_chunk(size_bytes=limits.MAX_STREAM_BYTES)], "limit of 67,108,864 bytes"),
        ([build_chunk(str(n)) for n in range(limits.MAX_STREAMS)], "limit of 1,000 streams"),
    ],
)
def test_exceeded_limit_fails_an_activity_and_makes_a_run_stuck(chunks, message):
    builder, task_token = start_writer()
    effects = builder.apply(AppendToStreams(task_token, 2, chunks))
    [failed] = [event for event in effects.events if event.type == "ActivityTaskFailed"]
    assert message in failed.failure.message
    builder.apply_decisions(*map(WriteStream, chunks))
    assert builder.state.run.status is Status.STUCK
    assert message in builder.state.decision_task.latest_failure.message


def test_discarded_decision_task_writes_nothing():
    builder = start_run()
    task_token = builder.dispatch_decision_task().task_token
    builder.apply(Signal("signal", "w", "go"))
    decisions = [WriteStream(build_chunk()), CompleteWorkflowExecution()]
    builder.apply(DecisionTaskResult(task_token, decisions))
    assert builder.state.run.streams is None


def test_deleting_a_run_drops_the_logs_of_its_streams():
    builder, task_token = start_writer()
    builder.apply(Terminate("terminate", "w"), AttemptResult(task_token, "cancelled", 0))
    key = f"stream:6:tokens:w:{builder.state.run.run_id}"
    drops = builder.apply(DeleteRun("delete", "w")).commit.drops
    assert drops[1:] == [(key, 1), (f"discards:{key}", 1)]
