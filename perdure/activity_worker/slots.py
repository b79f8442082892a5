"""Chooses which queued attempt gets a free slot, and which to return to the coordinators."""

from heapq import heapify, heappop, heappush

from perdure.activity_worker.execution.attempt import Attempt, RegisteredActivity

# A queue retains as many attempts as it would start in this many checks, at its latest throughput.
RETAINED_CHECK_COUNT = 2

type QueueEntry = tuple[int, int, Attempt]  # negated priority, arrival number, attempt


class ActivityQueue:
    """The queued attempts and the slot usage of one activity type."""

    def __init__(self, max_running_count: int) -> None:
        self.max_running_count = max_running_count
        self.running_count = 0
        self.ended_count = 0  # since the last `take_surplus`
        self.heap: list[QueueEntry] = []

    def has_capacity(self) -> bool:
        return self.running_count < self.max_running_count


class SlotScheduler:
    def __init__(self, slot_count: int, limits: dict[RegisteredActivity, int]) -> None:
        self.running_count = 0
        self.nonempty_queues: list[ActivityQueue] = []
        # Coordinators send no tasks for these queues until they receive `CapacityAvailable`.
        self.saturated_queues: set[ActivityQueue] = set()
        self._slot_count = slot_count
        self._queues = {activity: ActivityQueue(limit) for activity, limit in limits.items()}
        self._arrival_count = 0
        self._checked_arrival_count = 0

    def add(self, attempt: Attempt) -> None:
        queue = self._queues[attempt.activity]
        if not queue.heap:
            self.nonempty_queues.append(queue)
        self._arrival_count += 1
        heappush(queue.heap, (-attempt.task.activity.priority, self._arrival_count, attempt))

    def take_next(self) -> Attempt | None:
        """Returns the highest-priority attempt that can start. It holds a slot until `release`."""
        if self.running_count >= self._slot_count:
            return None
        best = None
        for queue in self.nonempty_queues:
            if queue.has_capacity() and (best is None or queue.heap[0] < best.heap[0]):
                best = queue
        if best is None:
            return None
        attempt = heappop(best.heap)[2]
        if not best.heap:
            self.nonempty_queues.remove(best)
        best.running_count += 1
        self.running_count += 1
        return attempt

    def release(self, attempt: Attempt) -> None:
        queue = self._queues[attempt.activity]
        queue.running_count -= 1
        queue.ended_count += 1
        self.running_count -= 1

    def has_backlog(self, attempt: Attempt) -> bool:
        """Whether more attempts of its activity are queued than can run at once."""
        queue = self._queues[attempt.activity]
        return len(queue.heap) > queue.max_running_count

    def remove(self, attempt: Attempt) -> None:
        queue = self._queues[attempt.activity]
        self._replace_entries(queue, [entry for entry in queue.heap if entry[2] is not attempt])

    def take_all(self) -> list[Attempt]:
        attempts = [entry[2] for queue in self.nonempty_queues for entry in sorted(queue.heap)]
        for queue in list(self.nonempty_queues):
            self._replace_entries(queue, [])
        return attempts

    def take_surplus(self) -> list[Attempt]:
        """Removes the attempts that were queued before the last call and would not start soon."""
        surplus: list[Attempt] = []
        for queue in list(self.nonempty_queues):
            retained_count = RETAINED_CHECK_COUNT * queue.ended_count
            retained = []
            for index, entry in enumerate(sorted(queue.heap)):
                if index < retained_count or entry[1] > self._checked_arrival_count:
                    retained.append(entry)
                else:
                    surplus.append(entry[2])
                    self.saturated_queues.add(queue)
            self._replace_entries(queue, retained)
        for queue in self._queues.values():
            queue.ended_count = 0
        self._checked_arrival_count = self._arrival_count
        return surplus

    def has_regained_capacity(self) -> bool:
        """Whether a saturated queue could start an attempt now."""
        has_free_slot = self.running_count < self._slot_count
        return has_free_slot and any(queue.has_capacity() for queue in self.saturated_queues)

    def prune_saturated_queues(self) -> None:
        self.saturated_queues -= {queue for queue in self.saturated_queues if queue.has_capacity()}

    def _replace_entries(self, queue: ActivityQueue, entries: list[QueueEntry]) -> None:
        heapify(entries)
        queue.heap = entries
        if not entries:
            self.nonempty_queues.remove(queue)
