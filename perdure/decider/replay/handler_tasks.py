"""Tracks the tasks of a run's unfinished signal and update handlers."""

import asyncio
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import islice

from perdure.decider.event_loop.futures import Task
from perdure.shared.definitions import Handler

# The task id of the handler that the current task is or descends from. It is None under `run`.
current_handler_id: ContextVar[int | None] = ContextVar("handler_id", default=None)


class HandlerTasks:
    def __init__(self) -> None:
        self.handlers: dict[Task, Handler] = {}
        self.unstarted_count = 0  # how many of the newest tasks have not run yet
        self.continuing: set[int | None] = set()  # `current_handler_id` at each continue-as-new

    def iter_suspended(self) -> Iterator[Handler]:
        """Yields the started handlers, except that of the current task."""
        started = islice(self.handlers.items(), len(self.handlers) - self.unstarted_count)
        current_task = asyncio.current_task()
        return (handler for task, handler in started if task is not current_task)

    def iter_unstarted(self) -> Iterator[Task]:
        return islice(reversed(self.handlers), self.unstarted_count)

    def has_blocking_handler(self) -> bool:
        """Whether another handler has started, and is not unwinding from `continue_as_new`."""
        started = islice(self.handlers, len(self.handlers) - self.unstarted_count)
        current_task = asyncio.current_task()
        return any(task is not current_task and task.id not in self.continuing for task in started)

    def list_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(f"{h.kind} {h.name}" for h in self.handlers.values()))
