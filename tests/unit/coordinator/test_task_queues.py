from perdure.coordinator.matching import task_queues
from perdure.shared.protocol.value_types import RunSpec


def test_the_size_of_a_first_decision_rises_at_once_and_falls_gradually():
    queue, sizes_kb = task_queues.TaskQueue(RunSpec("order").get_route()), []
    for task_count in 1, 1, 1, 1, 1_000, 1, 100_000:
        queue.record_first_decision(task_count)
        sizes_kb.append(queue.first_decision_bytes // 1_024)
    assert sizes_kb == [512, 256, 128, 128, 2_000, 1_000, 8_192]
