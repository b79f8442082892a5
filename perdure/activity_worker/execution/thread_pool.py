"""Threads for synchronous activities.

`ThreadPoolExecutor` costs two futures and an event loop wakeup per call, and its threads block
interpreter exit. These threads are daemons, and deliver their results in batches.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class ThreadPool[Job, Result]:
    """Calls `run`, which must not raise, in a thread, and then `on_end` on the event loop."""

    def __init__(self, run: Callable[[Job], Result], on_end: Callable[[Job, Result], None]) -> None:
        self._run = run
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._results: deque[tuple[Job, Result]] = deque()
        self._thread_count = 0
        self._busy_count = 0
        self._is_delivery_scheduled = False

    def submit(self, job: Job) -> None:
        if self._busy_count == self._thread_count:
            name = f"perdure-activity-{self._thread_count}"
            threading.Thread(target=self._run_jobs, name=name, daemon=True).start()
            self._thread_count += 1
        self._busy_count += 1
        self._jobs.put(job)

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._jobs.put(None)

    def _run_jobs(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._results.append((job, self._run(job)))
            del job  # An idle thread must not keep a payload in memory.
            if not self._is_delivery_scheduled:
                self._is_delivery_scheduled = True
                with suppress(RuntimeError):  # The event loop is closed.
                    self._loop.call_soon_threadsafe(self._deliver_results)

    def _deliver_results(self) -> None:
        self._is_delivery_scheduled = False
        while self._results:
            self._busy_count -= 1
            self._on_end(*self._results.popleft())
