"""Futures and tasks whose hashes, and so their order in a set, are the same in every process."""

import asyncio
from typing import Any

from perdure.decider.source_locations import SourceLocation

ANYIO_CANCEL_PREFIX = "Cancelled via cancel scope "


class Future(asyncio.Future[Any]):
    __slots__ = ("creation_index",)
    creation_index: int

    def __hash__(self) -> int:
        return self.creation_index


class Task(asyncio.Task[Any]):
    __slots__ = (
        "canceller",
        "creation_index",
        "group",
        "id",
        "is_root",
        "location",
        "parent_id",
        "shielded",
    )
    canceller: asyncio.Task[Any]  # unset until a task cancels this one
    creation_index: int
    group: asyncio.TaskGroup | None
    id: int  # counts only tasks, so it does not depend on how many futures asyncio creates
    is_root: bool  # runs `run` or a handler, so no other task can catch its exceptions
    location: SourceLocation | None  # of the user code that created it
    parent_id: int  # of the task that created it, or 0; unset for a root task
    shielded: bool  # a saga waits for it without cancelling it

    def __hash__(self) -> int:
        return self.id

    def cancel(self, msg: Any = None) -> bool:
        if not self.done() and (caller := asyncio.current_task(self.get_loop())):
            self.canceller = caller
        if isinstance(msg, str) and msg.startswith(ANYIO_CANCEL_PREFIX):
            msg = f"{ANYIO_CANCEL_PREFIX}of anyio"  # The rest has an address, which replay changes.
        return super().cancel(msg)

    def is_cancelled_by_task(self) -> bool:
        """False if only its own timeout cancelled it, since it may then continue."""
        return self.cancelling() > 0 and hasattr(self, "canceller")


def is_root_task(task: object) -> bool:
    return isinstance(task, Task) and task.is_root
