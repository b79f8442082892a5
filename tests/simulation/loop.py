"""An event loop on virtual time, whose callbacks belong to processes that can pause or crash."""

import asyncio
import contextvars
import itertools
from collections import deque
from heapq import heappop, heappush

MAX_CALLBACKS = 1_000_000

current_process = contextvars.ContextVar("simulated process", default=None)


class LivelockError(Exception):
    """The loop ran MAX_CALLBACKS callbacks without finishing its main task."""


class SimulatedProcess:
    """Owns every task and callback that is scheduled in its `context`."""

    def __init__(self, name):
        self.name = name
        self.is_alive = True
        self.deferred_callbacks = None  # a list while the process is paused or killed
        self.context = contextvars.Context()
        self.context.run(current_process.set, self)

    def create_task(self, coroutine):
        return asyncio.create_task(coroutine, context=self.context.copy())

    def pause(self):
        if self.deferred_callbacks is None:
            self.deferred_callbacks = []

    def resume(self):
        if self.is_alive and self.deferred_callbacks is not None:
            asyncio.get_running_loop().ready.extend(self.deferred_callbacks)
            self.deferred_callbacks = None

    def kill(self):
        """Acts like SIGKILL: no `finally` block runs."""
        self.pause()
        self.is_alive = False


class VirtualLoop(asyncio.AbstractEventLoop):
    """Advances to the next timer whenever no callback is ready. It has no I/O and no threads."""

    def __init__(self, on_error):
        self.ready = deque()
        self.tasks = []  # every task that the loop has created, including finished ones
        self.call_exception_handler = on_error
        self._now_s = 0.0
        self._timers = []
        self._sequence_numbers = itertools.count()
        self._task_factory = None

    def run_until_complete(self, coroutine):
        outer_loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(coroutine)
            self._run_callbacks(task)
            return task.result()
        finally:
            asyncio._set_running_loop(outer_loop)

    def _run_callbacks(self, task):
        ready, timers = self.ready, self._timers
        for _ in range(MAX_CALLBACKS):
            if not ready:
                if task.done():
                    return
                self._now_s = max(self._now_s, timers[0][0])
                while timers and timers[0][0] <= self._now_s:
                    ready.append(heappop(timers)[2])
            handle = ready.popleft()
            if not handle._cancelled:
                process = handle._context.get(current_process)
                if process is None or process.deferred_callbacks is None:
                    handle._run()
                else:
                    process.deferred_callbacks.append(handle)
        raise LivelockError(f"still busy after {MAX_CALLBACKS:,} callbacks, at {self._now_s:.3f} s")

    def time(self):
        return self._now_s

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now_s + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heappush(self._timers, (when, next(self._sequence_numbers), handle))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        if self._task_factory is None:
            self.tasks.append(asyncio.Task(coroutine, loop=self, **options))
        else:
            self.tasks.append(self._task_factory(self, coroutine, **options))
        return self.tasks[-1]

    def get_task_factory(self):
        return self._task_factory

    def set_task_factory(self, factory):
        self._task_factory = factory

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        """A cancelled timer stays in the heap until it is due, and is then skipped."""
