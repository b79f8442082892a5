"""The `__stack__` query: what each task of a run is waiting for, and at which line."""

import itertools
from typing import Any

from perdure.decider import source_locations
from perdure.decider.event_loop.futures import Task
from perdure.decider.event_loop.loop import WorkflowLoop
from perdure.decider.replay.pending_decisions import PendingDecision, describe_step
from perdure.decider.source_locations import SourceLocation, iter_await_chain

STACK_QUERY = "__stack__"
MAX_REPORTED_TASKS = 200

# By the qualified name of a task's innermost coroutine.
_WAIT_DESCRIPTIONS = {
    "wait_until": "a condition",
    "Condition.wait": "a condition",
    "MainTask._wait_for_handlers": "handlers to finish",
    "sleep": "a timer",
    "Event.wait": "an event",
    "Lock.acquire": "a lock",
    "Semaphore.acquire": "a semaphore",
    "Queue.get": "an item from a queue",
    "Queue.put": "room in a queue",
    "Queue.join": "a queue to empty",
}


def describe_tasks(loop: WorkflowLoop) -> list[dict[str, Any]]:
    return [
        {
            "task": task.get_name(),
            "waiting_for": _describe_wait(task),
            "frames": [
                {"file": f.filename, "line": f.lineno, "function": f.name, "source": f.line}
                for f in source_locations.build_stack_summary(list_locations(task))
            ],
        }
        for task in itertools.islice(loop.tasks.values(), MAX_REPORTED_TASKS)
    ]


def find_waiting_locations(loop: WorkflowLoop) -> list[SourceLocation]:
    """Returns the stack of the oldest task that has a location in user code."""
    return next(filter(None, map(list_locations, loop.tasks.values())), [loop.default_location])


def list_locations(task: Task) -> list[SourceLocation]:
    locations = source_locations.list_user_locations(iter_await_chain(task.get_coro()))
    return locations or ([location] if (location := getattr(task, "location", None)) else [])


def _describe_wait(task: Task) -> str:
    frames = list(iter_await_chain(task.get_coro()))
    if not frames:
        return "nothing"
    # A coroutine that waits for a decision's result has that decision in a local variable.
    for value in frames[-1].f_locals.values():
        if isinstance(value, PendingDecision):
            return describe_step(value.decision)
    return _WAIT_DESCRIPTIONS.get(frames[-1].f_code.co_qualname, "other tasks")
