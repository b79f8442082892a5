"""Checksums of the variables that identify the item for which a task takes a step.

Another build may change a timer's duration, or a call's queue or context. But so does a loop that
visits its items in another order, as one over a set does under another hash seed. The variables
tell the two apart. Numbers and deadlines are omitted, because they change with a duration.
"""

import dis
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from enum import Enum
from functools import cache
from itertools import islice, pairwise
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any
from uuid import UUID
from zlib import crc32

from perdure.decider.event_loop.anyio_compat import is_anyio_module
from perdure.decider.event_loop.futures import Task
from perdure.decider.replay.interception import list_own_await_chain
from perdure.decider.source_locations import is_user_code

type Checksums = dict[str, str]  # of each value, by the checksum of its path

MAX_CHECKSUMS = 24
MAX_VISITED_VALUES = 100
MAX_STRING_LENGTH = 500
MAX_TASK_DEPTH = 8


def iter_task_ancestry(task: Any) -> Iterator[Task]:
    """Yields `task`, then the task that created it, and so on."""
    for _ in range(MAX_TASK_DEPTH):
        if not isinstance(task, Task):
            return
        yield task
        loop: Any = task.get_loop()
        task = None if task.is_root else loop.tasks.get(task.parent_id)


def list_user_frames(task: Task) -> list[FrameType]:
    """The outermost is first."""
    return [
        frame
        for frame in list_own_await_chain(task.get_coro())
        if is_user_code(frame.f_code.co_filename)
        and not is_anyio_module(frame.f_globals.get("__name__"))
    ]


def compute_checksums(task: Task, depth: int) -> Checksums:
    """Visits the local variables and their parts breadth first. `depth` is 1 for a parent task."""
    variables: dict[str, Any] = {}
    for frame in list_user_frames(task):
        for name, value in frame.f_locals.items():
            if issubclass(type(value), date) and name in _list_loop_targets(frame.f_code):
                value = str(value)
            path = f"{depth}{name}"
            while path in variables:
                path += "'"
            variables[path] = value
    queue, checksums = list(reversed(variables.items())), {}
    for path, value in queue:  # grows while it is iterated
        cls = type(value)
        with suppress(Exception):  # from a proxy's `__getattr__`, or another method of the user's
            if issubclass(cls, (str, bytes, Enum, UUID, PurePath)):
                text = ascii((value if cls is bytes else str(value))[:MAX_STRING_LENGTH])
                checksums[compute_checksum(path)[:4]] = compute_checksum(text)[:6]
            else:
                parts = islice(_iter_parts(value), max(0, MAX_VISITED_VALUES - len(queue)))
                queue += [(f"{path}.{key}", part) for key, part in parts if type(key) in (str, int)]
        if len(checksums) == MAX_CHECKSUMS:
            break
    return checksums


def compute_checksum(text: str) -> str:
    return f"{crc32(text.encode(errors='replace')):08x}"


def _iter_parts(value: Any) -> Iterable[tuple[Any, Any]]:
    cls = type(value)
    if issubclass(cls, dict):
        return dict.items(value)
    if issubclass(cls, (list, tuple)):
        return enumerate(value)
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not (cls.__module__ == "__main__" or (file and is_user_code(file))):
        return ()
    state: Any = object.__getstate__(value)  # Unlike `vars`, it has the slots too.
    states = state if type(state) is tuple else [state]
    return (item for attributes in states for item in (attributes or {}).items())


@cache
def _list_loop_targets(code: CodeType) -> set[str]:
    return {
        name
        for previous, store in pairwise(dis.get_instructions(code))
        if previous.opname == "FOR_ITER"
        for name in (store.argval[:1] if type(store.argval) is tuple else [store.argval])
    }
