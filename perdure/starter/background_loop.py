"""An event loop in a dedicated thread, for the blocking client."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from perdure.shared.errors import OutcomeUnknown, Unavailable
from perdure.shared.runtime import find_running_loop

CLOSED_MESSAGE = "the client is closed"

# In a call of a blocking client: the event loop of the thread that waits for it, if any.
blocked_loop_var: ContextVar[object] = ContextVar("perdure.blocked_loop", default=None)


async def _wait_for_stop(stop: asyncio.Event, exit_stack: AsyncExitStack) -> None:
    async with exit_stack:
        await stop.wait()


class _Call[T]:
    """A coroutine that a thread waits for, at less cost than with a `concurrent.futures.Future`."""

    task: asyncio.Task[T]

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self.coroutine = coroutine
        self.context = copy_context()
        self.running_lock = threading.Lock()
        self.running_lock.acquire()

    def start_task(self, loop: asyncio.AbstractEventLoop) -> None:
        self.task = loop.create_task(self.coroutine, context=self.context)
        self.task.add_done_callback(self._release_caller)

    def cancel_task(self) -> None:
        self.task.cancel()

    def _release_caller(self, _task: object) -> None:
        self.running_lock.release()


def _start_calls(calls: list[_Call[Any]], lock: threading.Lock) -> None:
    with lock:
        batch = calls.copy()
        calls.clear()
    loop = asyncio.get_running_loop()
    for call in batch:
        call.start_task(loop)


class LoopRunner:
    """Runs calls on an event loop in another thread, which it does not own."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._new_calls: list[_Call[Any]] = []
        self._new_calls_lock = threading.Lock()

    def run[T](self, call: Coroutine[Any, Any, T]) -> T:
        """Blocks until `call` finishes. Ctrl-C cancels `call` and leaves the loop running."""
        try:
            with blocked_loop_var.set(find_running_loop()):
                self._submit(pending := _Call(call))
        except BaseException:
            call.close()  # avoids a "never awaited" warning
            raise
        try:
            pending.running_lock.acquire()
        except BaseException:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(pending.cancel_task)
            raise
        if pending.task.cancelled():
            raise OutcomeUnknown("the client was closed during the call")
        return pending.task.result()

    def iter_items[T](self, items: AsyncIterator[T], batch_size: int = 1) -> Generator[T]:
        """Fetches in batches, because a thread switch costs more than a prefetched item."""

        async def read_batch() -> list[T]:
            # Iteration starts on the loop, so that the loop closes an abandoned generator.
            batch = []
            async for item in items:
                batch.append(item)
                if len(batch) == batch_size:
                    break
            return batch

        while batch := self.run(read_batch()):
            yield from batch

    def close(self) -> None:
        pass

    def _submit(self, call: _Call[Any]) -> None:
        if blocked_loop_var.get() is self._loop:
            raise RuntimeError(
                "a blocking client was called on the event loop that must make the call; "
                "in an async def, use the async client"
            )
        with self._new_calls_lock:
            if not self._new_calls:  # Later calls share this wake-up, and so share a frame.
                self._loop.call_soon_threadsafe(_start_calls, self._new_calls, self._new_calls_lock)
            self._new_calls.append(call)


class BackgroundLoop(LoopRunner):
    """Closes when it is garbage collected, so its thread must not refer to it."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._close_lock = threading.Lock()
        super().__init__(loop := asyncio.new_event_loop())
        self._exit_stack, stop = AsyncExitStack(), asyncio.Event()
        # The collector may run in any thread, including the loop's, so this does not wait.
        self._request_stop = weakref.finalize(self, loop.call_soon_threadsafe, stop.set)
        self._request_stop.atexit = False
        main = _wait_for_stop(stop, self._exit_stack)
        run_loop = partial(asyncio.run, main, loop_factory=lambda: loop)
        self._thread = threading.Thread(target=run_loop, name="perdure-client", daemon=True)
        self._thread.start()

    def enter_context[T](self, context: AbstractAsyncContextManager[T]) -> T:
        """Enters `context` until the loop closes. If that fails, closes the loop."""
        try:
            return self.run(self._exit_stack.enter_async_context(context))
        except BaseException:
            self.close()
            raise

    def _submit(self, call: _Call[Any]) -> None:
        if os.getpid() != self._pid:
            raise Unavailable("a client does not survive a fork; connect in the child process")
        with self._close_lock:
            if not self._request_stop.alive:
                raise Unavailable(CLOSED_MESSAGE)
            super()._submit(call)

    def close(self) -> None:
        if not self._request_stop.alive or os.getpid() != self._pid:
            return
        try:
            self.run(self._exit_stack.aclose())
        finally:
            with self._close_lock:
                self._request_stop()
            self._thread.join()
