from perdure.coordinator.cluster.member_registry import Assignment, MemberRegistry
from perdure.coordinator.internal_messages import TaskLost
from perdure.shared.protocol.messages import MemberHeartbeat
from perdure.shared.protocol.value_types import Route, TaskToken
from perdure.shared.runtime import Timing

TASK_TOKEN = TaskToken("w", 5, 7)


def build_heartbeat(sequence_number):
    return MemberHeartbeat(sequence_number, "worker", "name", 1, [], [])


def assign_task():
    registry = MemberRegistry(Timing())
    member = registry.update("worker", build_heartbeat(1), 0)
    member.add_assignment(Assignment(TASK_TOKEN, Route("activity", "default", "send", ""), 0))
    return registry, member


def test_heartbeats_that_waited_in_the_inbox_do_not_show_that_a_task_is_lost():
    registry, member = assign_task()
    registry.record_heartbeat_arrival("worker", 10)
    for number in range(2, 12):  # one slow batch for each
        assert registry.find_lost_tasks(member, build_heartbeat(number), number) == []
    assert registry.find_lost_tasks(member, build_heartbeat(12), 12) == [TaskLost(TASK_TOKEN)]


def test_a_sidecar_keeps_its_worker_alive_and_blocks_it_only_while_it_is_silent():
    registry, member = assign_task()
    for now_s in range(10):
        registry.record_message("worker", now_s)
        assert not registry.record_sidecar_heartbeat("worker", now_s).is_blocked
    for now_s in range(10, 20):
        registry.record_sidecar_heartbeat("worker", now_s)
        registry.count_missed_heartbeat()
        assert registry.expire_members() == []
    assert member.is_blocked
    assert not registry.update("worker", build_heartbeat(2), 20).is_blocked
