import pytest

from perdure.coordinator.cluster.member_registry import Assignment, MemberRegistry
from perdure.coordinator.internal_messages import TaskLost
from perdure.coordinator.rules.attempts import WORKER_LOST
from perdure.coordinator.rules.crash_attribution import attribute_crash, draw_jitter_ms
from perdure.shared.protocol.messages import MemberHeartbeat
from perdure.shared.protocol.value_types import RetryPolicy, TaskToken
from perdure.shared.runtime import Timing
from tests.unit.coordinator.rules.builder import start_run

TASK_TOKEN = TaskToken("w", 1, 1)


def build_task(crash_count):
    builder = start_run()
    task = builder.schedule_activity()
    builder.state.add_crash_count(task, crash_count)
    return builder.state, task


@pytest.mark.parametrize(("isolated_nonce", "expected"), [(1, 2), (0, 6), (2, None)])
def test_crashes_until_attribution_depend_on_which_task_started_in_isolation(
    isolated_nonce, expected
):
    state, task = build_task(crash_count=2)
    task_tokens = [TASK_TOKEN, TaskToken("another coordinator's workflow", 1, 2)]
    heartbeat = MemberHeartbeat(1, "worker", "w", 2, [], task_tokens, isolated_nonce=isolated_nonce)

    def crash_worker():
        registry = MemberRegistry(Timing())
        member = registry.update("worker", heartbeat, 0)
        member.add_assignment(Assignment(TASK_TOKEN, state.get_route(task), 0))
        member.missed_heartbeats = 100
        [report] = registry.expire_members()
        return attribute_crash(state, task, report)

    assert next((count for count in range(1, 20) if crash_worker()), None) == expected


def test_a_workers_only_task_fails_on_the_third_crash():
    builder = start_run()
    task = builder.schedule_activity(retry=RetryPolicy(attempts=1))
    for _ in range(3):
        builder.advance(60_000)
        effects = builder.apply(TaskLost(builder.dispatch_activity(task), True, True, True))
    assert effects.events[0].failure == WORKER_LOST


@pytest.mark.parametrize(("crash_count", "max_ms"), [(1, 0), (2, 2_000), (5, 16_000), (99, 30_000)])
def test_jitter_doubles_with_each_crash_up_to_a_maximum(crash_count, max_ms):
    state, task = build_task(crash_count)
    delays_ms = [draw_jitter_ms(state, task, TaskLost(TASK_TOKEN, True)) for _ in range(200)]
    assert 0.9 * max_ms <= max(delays_ms) <= max_ms
