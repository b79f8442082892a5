import pytest

from perdure.coordinator.rules.timeouts import REPORT_GRACE_MS, find_next_timeout
from perdure.shared.protocol.messages import AttemptProgress, AttemptResult, CancelAttempt
from perdure.shared.protocol.value_types import RetryPolicy
from tests.unit.coordinator.rules.builder import START_MS, start_run


def start_attempt(**options):
    builder = start_run()
    task = builder.schedule_activity(retry=RetryPolicy(attempts=1), **options)
    task_token = builder.dispatch_activity(task)
    builder.apply(AttemptProgress(task_token, 0))
    return builder, task, task_token


@pytest.mark.parametrize(
    ("option", "timeout_type"),
    [
        ("timeout_ms", "START_TO_CLOSE"),
        ("total_timeout_ms", "SCHEDULE_TO_CLOSE"),
        ("heartbeat_timeout_ms", "HEARTBEAT"),
    ],
)
def test_a_timeout_expires_only_after_its_full_duration(option, timeout_type):
    builder, _, task_token = start_attempt(**{option: 100})
    assert builder.advance(100).messages == []
    assert builder.advance(1).messages == [CancelAttempt(task_token, "timeout")]
    effects = builder.apply(AttemptResult(task_token, "cancelled", 0))
    assert effects.events[0].timeout_type == timeout_type


@pytest.mark.parametrize(
    ("idempotent", "is_poller", "expected"),
    [
        (True, False, (START_MS + REPORT_GRACE_MS + 501, "START_TO_CLOSE")),
        (False, False, (START_MS + 101, "SCHEDULE_TO_START")),
        (True, True, (START_MS + 101, "SCHEDULE_TO_START")),
    ],
)
def test_a_dispatched_attempt_is_presumed_started_unless_it_needs_a_claim(
    idempotent, is_poller, expected
):
    builder = start_run()
    task = builder.schedule_activity(queue_timeout_ms=100, timeout_ms=500, idempotent=idempotent)
    builder.dispatch_activity(task, is_poller)
    assert find_next_timeout(builder.state, task) == expected


def test_a_heartbeat_restarts_the_heartbeat_timeout():
    builder, task, task_token = start_attempt(heartbeat_timeout_ms=100)
    builder.advance(90)
    builder.apply(AttemptProgress(task_token, 90, heartbeat=True))
    assert task.due_ms == START_MS + 191


@pytest.mark.parametrize("option", ["timeout_ms", "heartbeat_timeout_ms"])
def test_an_attempt_does_not_time_out_until_its_report_could_have_arrived(option):
    builder, task, _ = start_attempt(**{option: 100})
    builder.context.reachable_since_ms = START_MS + 500
    assert builder.advance(500).messages == []
    assert task.due_ms >= START_MS + 500 + REPORT_GRACE_MS


def test_a_heartbeat_timeout_during_a_stall_is_postponed():
    builder, task, _ = start_attempt(heartbeat_timeout_ms=100)
    builder.context.stall_range_ms = range(START_MS + 50, START_MS + 300)
    assert builder.advance(300).messages == []
    assert task.due_ms == START_MS + 300 + REPORT_GRACE_MS
