"""The queued tasks of one route, ordered by priority and then round-robin among runs."""

from heapq import heapify, heappop, heappush

from perdure.coordinator.cluster.member_registry import MemberRegistry, RouteCapacity
from perdure.coordinator.fairness import FairQueueClock
from perdure.coordinator.state.cache import CacheEntry
from perdure.shared.builds.gap_analysis import select_builds
from perdure.shared.builds.known_builds import KnownBuilds
from perdure.shared.protocol.builds import get_ranking, rank_route
from perdure.shared.protocol.state import PendingTask
from perdure.shared.protocol.value_types import Route

MAX_FAST_TASK_MS = 20
PREFETCH_MS = 50  # the amount of work that a member may be sent beyond its slots
MAX_PREFETCHED_TASKS = 2_000
# A run's fast tasks are dispatched in groups of this size, so that their results return together.
FAST_TASKS_PER_ROUND = 64

# A first decision may be a large fan-out, so it counts towards its decider's assigned bytes with
# the size of its type's recent ones. These bounds allow 256 and 4 at once; the initial size, 32.
MIN_FIRST_DECISION_BYTES = 128 * 1024
MAX_FIRST_DECISION_BYTES = 8 * 1024 * 1024
INITIAL_FIRST_DECISION_BYTES = 1024 * 1024
BYTES_PER_TASK = 2 * 1024

# All first decision tasks share one fairness key. With a key per run, a burst of starts would
# interleave and evict each other from the deciders' sticky caches.
NEW_RUNS_KEY = ""

# The rank (-priority), round, queued_ms, sequence number, cache entry, task and fairness key.
type QueuedTask = tuple[int, int, int, int, CacheEntry, PendingTask, str]


class TaskQueue:
    def __init__(self, route: Route) -> None:
        self.route = route  # a `RankedRoute` if some builds should not get its tasks
        self.plain_route = rank_route(route, None)
        self.heap: list[QueuedTask] = []  # includes stale tasks, which were withdrawn or evicted
        self.capacities: list[RouteCapacity] = []  # of the members that may get its tasks
        self.capacities_by_build: dict[str | None, list[RouteCapacity]] = {}
        self.newest_capacities: list[RouteCapacity] = []
        self.capacities_version = -1
        self.evicted_rank: int | None = None  # the best rank in its evicted backlog
        self.loaded_count = 0  # the total of tasks loaded from the store
        self.dispatched_count = 0
        self.last_dispatch_number = 0  # orders queues whose heads have equal priority
        self.fast_result_count = 0  # consecutive results within MAX_FAST_TASK_MS
        self.first_decision_bytes = INITIAL_FIRST_DECISION_BYTES
        self._mean_duration_ms = 0.0
        self._clock = FairQueueClock(FAST_TASKS_PER_ROUND)
        self._sequence_number = 0
        self._compaction_threshold = 1_024

    def update_capacities(self, registry: MemberRegistry, builds: KnownBuilds) -> None:
        by_build: dict[str, list[RouteCapacity]] = {}
        for capacity in registry.find_route_capacities(self.plain_route):
            by_build.setdefault(capacity.member.build, []).append(capacity)
        selected = select_builds(get_ranking(self.route), by_build)
        self.capacities_by_build = {build: by_build[build] for build in selected}
        self.capacities = [capacity for build in selected for capacity in by_build[build]]
        numbers = [builds.numbers.get(capacity.member.build, -1) for capacity in self.capacities]
        newest, pairs = max(numbers, default=-1), zip(self.capacities, numbers, strict=True)
        self.newest_capacities = [capacity for capacity, number in pairs if number == newest]
        self.capacities_version = registry.version

    def list_preferred_capacities(self, build: str | None) -> list[RouteCapacity]:
        """A run stays on its `build` while that is live. Any other goes to the newest build."""
        return self.capacities_by_build.get(build) or self.newest_capacities

    def push(self, entry: CacheEntry, task: PendingTask, is_loaded: bool) -> None:
        """A loaded task has already waited in the store, so it joins the current round."""
        state = entry.state
        key = state.workflow_id if state.run.previous_started_event_id else NEW_RUNS_KEY
        is_fast = key is NEW_RUNS_KEY or self.fast_result_count > FAST_TASKS_PER_ROUND
        round_number = self._clock.add(key, 1 if is_fast else FAST_TASKS_PER_ROUND, is_loaded)
        self._sequence_number += 1
        self.loaded_count += is_loaded
        rank, sequence_number = -state.get_priority(task), self._sequence_number
        heappush(self.heap, (rank, round_number, task.queued_ms, sequence_number, entry, task, key))
        if len(self.heap) > self._compaction_threshold:
            self.remove_stale_tasks()

    def get_head(self) -> QueuedTask | None:
        while self.heap:
            head = self.heap[0]
            if head[5].queued_ms and head[4].is_cached:
                return head
            self._clock.remove(heappop(self.heap)[6])
        return None

    def pop(self) -> QueuedTask:
        head = heappop(self.heap)
        self._clock.advance_to(head[1])
        self._clock.remove(head[6])
        self.dispatched_count += 1
        return head

    def remove_stale_tasks(self) -> None:
        retained: dict[int, QueuedTask] = {}
        for queued_task in self.heap:
            _, _, _, _, entry, task, fairness_key = queued_task
            if task.queued_ms and entry.is_cached and id(task) not in retained:
                retained[id(task)] = queued_task
            else:
                self._clock.remove(fairness_key)
        self.heap = list(retained.values())
        heapify(self.heap)
        self._compaction_threshold = 2 * len(self.heap) + 1_024

    def record_duration(self, elapsed_ms: int) -> None:
        self.fast_result_count = self.fast_result_count + 1 if elapsed_ms <= MAX_FAST_TASK_MS else 0
        self._mean_duration_ms += (min(elapsed_ms, MAX_FAST_TASK_MS) - self._mean_duration_ms) / 16

    def record_first_decision(self, task_count: int) -> None:
        """The estimate rises at once, and halves with each smaller decision."""
        size_bytes = min(task_count * BYTES_PER_TASK, MAX_FIRST_DECISION_BYTES)
        floor_bytes = max(self.first_decision_bytes // 2, MIN_FIRST_DECISION_BYTES)
        self.first_decision_bytes = max(size_bytes, floor_bytes)

    def compute_window(self, slots: int) -> int:
        """Returns how many tasks, prefetched ones included, a member with `slots` may hold."""
        prefetch_count = int(slots * PREFETCH_MS / (self._mean_duration_ms + 0.05))
        return slots + min(2 * self.fast_result_count, prefetch_count, MAX_PREFETCHED_TASKS)
