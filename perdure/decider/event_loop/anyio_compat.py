"""Uses anyio's internals, and patches them. Nothing here imports anyio unless the app has.

As in `asyncio_compat`, the patches change only the behaviour of code on a `DeterministicLoop`.
"""

import asyncio
from collections.abc import Callable, Iterator, MutableMapping, MutableSet
from functools import cache
from importlib import import_module
from types import CodeType, FrameType
from typing import Any

from perdure.decider.event_loop.asyncio_compat import DeterministicLoop, get_running_loop_or_none
from perdure.decider.event_loop.futures import Task

BACKEND_MODULE = "anyio._backends._asyncio"


def is_anyio_module(name: object) -> bool:
    return str(name).partition(".")[0] == "anyio"


def is_cancel_delivery(callback: Callable[..., object]) -> bool:
    """Whether this is the callback by which a cancelled scope cancels its tasks again."""
    return getattr(callback, "__qualname__", "") == "CancelScope._deliver_cancellation"


def is_spawn(code: CodeType, frame: FrameType) -> bool:
    """Whether `frame`, which runs `code`, is the one in which a task group creates a task."""
    has_name = code.co_qualname == "TaskGroup._spawn"
    return has_name and frame.f_globals.get("__name__") == BACKEND_MODULE


def get_group_parent_task(group: Any) -> Any:
    return group.cancel_scope._host_task


@cache
def install_patches() -> None:
    namespace = vars(import_module(BACKEND_MODULE))
    namespace["set"] = _create_set
    namespace["_task_states"] = TaskStates(namespace["_task_states"])


class InsertionOrderSet(MutableSet[Any]):
    def __init__(self, members: Any = ()) -> None:
        self._members = dict.fromkeys(members)

    def __contains__(self, member: object) -> bool:
        return member in self._members

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def add(self, value: Any) -> None:
        self._members[value] = None

    def discard(self, value: Any) -> None:
        self._members.pop(value, None)


def _create_set(members: Any = ()) -> MutableSet[Any]:
    """A scope cancels its child scopes in the order of a set, which depends on addresses."""
    is_in_workflow = isinstance(get_running_loop_or_none(), DeterministicLoop)
    return InsertionOrderSet(members) if is_in_workflow else set(members)


class TaskStates(MutableMapping[asyncio.Task[Any], Any]):
    """Keeps the state of a workflow's task on that task's loop, instead of in a global table.

    The table would never free the tasks of an evicted run, and their hashes are equal in all runs.
    """

    def __init__(self, global_states: MutableMapping[asyncio.Task[Any], Any]) -> None:
        self._global_states = global_states

    def _select_states(self, task: Any) -> Any:
        if type(task) is Task:
            return vars(task.get_loop()).setdefault("anyio_task_states", {})
        return self._global_states

    def __getitem__(self, task: asyncio.Task[Any]) -> Any:
        return self._select_states(task)[task]

    def __setitem__(self, task: asyncio.Task[Any], state: Any) -> None:
        self._select_states(task)[task] = state

    def __delitem__(self, task: asyncio.Task[Any]) -> None:
        del self._select_states(task)[task]

    def __iter__(self) -> Iterator[asyncio.Task[Any]]:
        return iter(self._global_states)

    def __len__(self) -> int:
        return len(self._global_states)
