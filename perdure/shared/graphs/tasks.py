"""A graph's tasks and their topological order."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_CYCLE_IDS_SHOWN = 20

STANDARD, DELAY, PRIORITY = range(3)


@dataclass(frozen=True, slots=True, eq=False)
class TaskType:
    name: str
    version: str = ""
    idempotent: bool = True
    mode: int = STANDARD
    options: dict[str, Any] = field(default_factory=dict)  # call options, as JSON values

    def __str__(self) -> str:
        return f"{self.name} (version {self.version})" if self.version else self.name


@dataclass(slots=True)
class Task:
    id: str
    type: TaskType | None  # None for a container
    metadata: dict[str, Any]
    parents: list[str]
    submit_value: int = 0  # in DELAY mode, a start time in ms; in PRIORITY mode, a rank


def build_child_map(tasks: Mapping[str, Task]) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {task_id: [] for task_id in tasks}
    for task in tasks.values():
        for parent in task.parents:
            children[parent].append(task.id)
    return children


def compute_stages(tasks: Mapping[str, Task]) -> dict[str, int]:
    """Returns each task's depth, in topological order. Omits tasks in or after a cycle."""
    children = build_child_map(tasks)
    in_degrees = {task.id: len(task.parents) for task in tasks.values()}
    queue = deque((task_id, 0) for task_id, count in in_degrees.items() if not count)
    stages = {}
    while queue:
        task_id, stage = queue.popleft()
        stages[task_id] = stage
        for child in children[task_id]:
            in_degrees[child] -= 1
            if not in_degrees[child]:
                queue.append((child, stage + 1))
    return stages


def find_cycle(tasks: Mapping[str, Task]) -> list[str]:
    """Returns the ids along a cycle, from parent to child and ending with the first, or []."""
    stages = compute_stages(tasks)
    current_id = next((task_id for task_id in tasks if task_id not in stages), None)
    if current_id is None:
        return []
    path: dict[str, int] = {}
    while current_id not in path:
        path[current_id] = len(path)
        current_id = next(parent for parent in tasks[current_id].parents if parent not in stages)
    return [current_id, *reversed(list(path)[path[current_id] :])]


def format_cycle(cycle: list[str]) -> str:
    if len(cycle) > MAX_CYCLE_IDS_SHOWN:
        half = MAX_CYCLE_IDS_SHOWN // 2
        cycle = [*cycle[:half], f"({len(cycle) - 2 * half:,} more)", *cycle[-half:]]
    labels = (task_id if task_id.isprintable() else repr(task_id) for task_id in cycle)
    return f"a cycle: {' -> '.join(labels)}"


class Frontier:
    """Tracks which tasks are ready to start. A container is done as soon as its parents are."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self.ready: deque[Task] = deque()
        self.done: set[str] = set()
        self._tasks = tasks
        self._children = build_child_map(tasks)
        # A root counts one implicit parent, which the next line releases.
        self._in_degrees = {task.id: len(task.parents) or 1 for task in tasks.values()}
        self._release(task.id for task in tasks.values() if not task.parents)

    def mark_done(self, task_id: str) -> None:
        self.done.add(task_id)
        self._release(self._children[task_id])

    def _release(self, task_ids: Iterable[str]) -> None:
        queue = deque(task_ids)
        while queue:
            task = self._tasks[queue.popleft()]
            self._in_degrees[task.id] -= 1
            if self._in_degrees[task.id]:
                continue
            if task.type is None:
                self.done.add(task.id)
                queue.extend(self._children[task.id])
            else:
                self.ready.append(task)
