"""Cancels the tasks that remain when a run ends, and waits for them, as `asyncio.run` does."""

import asyncio
import dis
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NoReturn

from perdure.decider.errors import DecisionTaskError, WorkflowAbort
from perdure.decider.event_loop import asyncio_compat
from perdure.decider.event_loop.futures import Task
from perdure.decider.event_loop.loop import WorkflowLoop
from perdure.decider.replay.handler_tasks import HandlerTasks
from perdure.decider.source_locations import is_user_code, iter_await_chain, list_user_locations
from perdure.shared.payloads.failures import is_run_failure

logger = logging.getLogger("perdure.workflow")

# Cleanup code can start further tasks, and a supervisor would restart its task for ever.
MAX_ROUNDS = 20
# The first instructions of the exception handlers that enter, and that leave, the `except`,
# `finally` and `with` blocks. The compiler adds other handlers to every `await` and coroutine.
_ENTER_OPCODE, _LEAVE_OPCODE = dis.opmap["PUSH_EXC_INFO"], dis.opmap["COPY"]


class RemainingTasks:
    def __init__(self, loop: WorkflowLoop, handler_tasks: HandlerTasks) -> None:
        self.is_cancelling = False
        self._round_count = 0
        self._loop = loop
        self._handler_tasks = handler_tasks

    def have_cleanup(self) -> bool:
        """If not, a cancel would run no user code, so the run can close without those steps."""
        loop = self._loop
        if loop.rules_version == 1 or loop.evicted:
            return False
        return bool(self._list_tasks()) and any(map(_is_in_user_block, self._iter_frames()))

    async def cancel_and_wait(self) -> None:
        """Runs one round. A cancel of the caller does not interrupt it."""
        if self._round_count == MAX_ROUNDS:
            self._abort_cleanup()
        tasks, self.is_cancelling = self._list_tasks(), True
        self._round_count += 1
        for task in tasks:
            if not _is_unwinding(task):  # a second cancel would interrupt its cleanup
                task.cancel()
        while not all(task.done() for task in tasks):
            with suppress(asyncio.CancelledError):
                await asyncio.wait(tasks)
        self.is_cancelling = False
        for task in filter(asyncio_compat.has_unretrieved_exception, tasks):
            error = asyncio_compat.peek_exception(task)
            if error is not None and is_run_failure(error):  # any other makes the run stuck
                logger.error("%s failed while the run ended", task.get_name(), exc_info=error)
        await self._loop.close_abandoned_generators()

    def _abort_cleanup(self) -> NoReturn:
        message = (
            f"the run cannot close, because cleanup code has started new tasks {MAX_ROUNDS} times "
            "in a row; do not restart a task that was cancelled"
        )
        locations = list_user_locations(islice(filter(_is_in_user_block, self._iter_frames()), 1))
        self._loop.error = self._loop.error or DecisionTaskError(
            "EndlessCleanup", message, locations
        )
        raise WorkflowAbort(message)

    def _list_tasks(self) -> list[Task]:
        """Omits the tasks of a task group, which cancels them itself."""
        omitted = {asyncio.current_task(), *self._handler_tasks.iter_unstarted()}
        return [
            task
            for task in self._loop.tasks.values()
            if not (task in omitted or task.done() or getattr(task, "group", None))
        ]

    def _iter_frames(self) -> Iterator[FrameType]:
        for task in self._loop.tasks.values():
            if task is not asyncio.current_task():
                yield from iter_await_chain(task.get_coro())
        generator: Any
        for generator in self._loop.generators:
            if generator.ag_frame is not None:
                yield generator.ag_frame
                yield from iter_await_chain(generator.ag_await)


def _is_unwinding(task: Task) -> bool:
    """Whether it was cancelled, and has not caught that and continued."""
    if not task.is_cancelled_by_task():
        return False
    awaited = asyncio_compat.get_awaited_future(task)
    if isinstance(awaited, asyncio.Task) or asyncio_compat.get_gather_children(awaited):
        return True  # The cancel was forwarded to those tasks, which the round covers too.
    frames = iter_await_chain(task.get_coro())
    handlers = (_list_handler_opcodes(frame.f_code, frame.f_lasti) for frame in frames)
    return any(opcodes.count(_LEAVE_OPCODE) > opcodes.count(_ENTER_OPCODE) for opcodes in handlers)


def _is_in_user_block(frame: FrameType) -> bool:
    """Whether `frame` is suspended in a `try` or `with` statement of user code."""
    code = frame.f_code
    return is_user_code(code.co_filename) and _LEAVE_OPCODE in _list_handler_opcodes(
        code, frame.f_lasti
    )


@lru_cache(maxsize=4_096)
def _list_handler_opcodes(code: CodeType, offset: int) -> bytes:
    """Returns the first opcode of each handler that an exception at `offset` passes through."""
    entries, opcodes = dis.Bytecode(code).exception_entries, []  # type: ignore[attr-defined]
    while entry := next((entry for entry in entries if entry.start <= offset < entry.end), None):
        offset = entry.target
        opcodes.append(code.co_code[offset])
    return bytes(opcodes)
