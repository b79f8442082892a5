"""The only module that uses asyncio's internals or patches asyncio.

Check it against each new Python release. `install_patches` applies the patches to the whole
process, but they change only the behaviour of code that runs on a `DeterministicLoop`.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from operator import attrgetter
from types import FrameType
from typing import Any

get_running_loop_or_none: Callable[[], Any] = asyncio._get_running_loop
set_running_loop: Callable[[Any], None] = asyncio._set_running_loop
enter_task: Callable[[Any, Any], None] = asyncio._enter_task
leave_task: Callable[[Any, Any], None] = asyncio._leave_task
has_unretrieved_exception = attrgetter("_log_traceback")
peek_exception = attrgetter("_exception")  # `exception()` would mark it as retrieved
get_group_parent_task = attrgetter("_parent_task")

# asyncio does not tell a loop why it creates a task, so the loop looks for these in the stack.
GROUP_CREATE_TASK_CODE = asyncio.TaskGroup.create_task.__code__
SHIELD_CODE = asyncio.shield.__code__


def get_awaited_future(task: object) -> Any:
    return getattr(task, "_fut_waiter", None)


def get_gather_children(future: object) -> Collection[Any]:
    """Empty unless `future` was returned by `asyncio.gather`."""
    return getattr(future, "_children", ())


def has_undelivered_cancel(task: object) -> bool:
    return getattr(task, "_must_cancel", False)


def detach_awaited_future(task: asyncio.Task[Any]) -> None:
    """Breaks the reference cycles of `task` with the future that it awaits and its waiters."""
    _remove_callbacks(task)
    for waiter in tuple(task._asyncio_awaited_by or ()):  # type: ignore[attr-defined]
        asyncio.future_discard_from_awaited_by(task, waiter)
    if (future := get_awaited_future(task)) is not None:
        _remove_callbacks(future)
        asyncio.future_discard_from_awaited_by(future, task)


def _remove_callbacks(future: asyncio.Future[Any]) -> None:
    for callback, _ in future._callbacks or ():
        future.remove_done_callback(callback)


def find_group_body_error(frames: Iterable[FrameType]) -> object:
    """Returns what the body of a task group raised, if `frames` are waiting in the group's exit."""
    name = asyncio.TaskGroup.__aexit__.__qualname__  # anyio's method has the same name
    exits = (frame for frame in frames if frame.f_code.co_qualname == name)
    return next((frame.f_locals.get(frame.f_code.co_varnames[2]) for frame in exits), None)


class DeterministicLoop:
    """The base class of the loops that the patches apply to."""

    creation_indexes: Iterator[int]  # gives each future and task its `creation_index`


@cache
def install_patches() -> None:
    tasks_module = vars(asyncio.tasks)
    tasks_module["set"] = vars(asyncio.taskgroups)["set"] = _create_set
    tasks_module["_GatheringFuture"].__hash__ = _hash_gather
    tasks_module["_GatheringFuture"].set_exception = _set_gather_exception
    if log_exception := tasks_module.get("_log_on_exception"):
        tasks_module["_log_on_exception"] = partial(_log_shielded_exception, log_exception)


class CreationOrderSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_get_creation_index))

    def pop(self) -> Any:
        oldest = min(super().__iter__(), key=_get_creation_index, default=None)
        self.remove(oldest)
        return oldest

    def copy(self) -> CreationOrderSet:
        return CreationOrderSet(self)


def _get_creation_index(member: object) -> int:
    return getattr(member, "creation_index", 0)


def _create_set(members: Iterable[Any] = ()) -> Collection[Any]:
    """Replaces `set` in `wait`, `as_completed` and `TaskGroup`: its order depends on addresses."""
    loop = get_running_loop_or_none()
    if not isinstance(loop, DeterministicLoop):
        return set(members)
    unique_members = dict.fromkeys(members)
    if not all(map(asyncio.isfuture, unique_members)):
        return unique_members  # coroutines, which `as_completed` only iterates over
    for future in unique_members:
        if not hasattr(future, "creation_index"):  # not created by `loop.create_future`
            future.creation_index = next(loop.creation_indexes)
    return CreationOrderSet(unique_members)


def _hash_gather(gather: Any) -> int:
    if not hasattr(gather, "creation_index"):
        if not isinstance(loop := gather.get_loop(), DeterministicLoop):
            return object.__hash__(gather)
        gather.creation_index = next(loop.creation_indexes)
    return int(gather.creation_index)


def _set_gather_exception(gather: Any, error: BaseException) -> None:
    """Makes a cancelled `gather` raise when its last child ends, instead of its first.

    Otherwise cleanup code or the run's close would precede attempts and children that still run.
    """
    if gather._cancel_requested and isinstance(gather.get_loop(), DeterministicLoop):
        if not hasattr(gather, "deferred_error"):
            gather.deferred_error = error, list(gather._children)
        error, children = gather.deferred_error
        while children and children[-1].done():
            children.pop()
        if children:
            return  # asyncio calls this again as each child ends
    asyncio.Future.set_exception(gather, error)


def _log_shielded_exception(log_exception: Callable[[Any], None], task: Any) -> None:
    """Python 3.14 logs the error of a task whose shield was cancelled, which marks it retrieved."""
    if not isinstance(task.get_loop(), DeterministicLoop):
        log_exception(task)
