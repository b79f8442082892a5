"""Runs each attempt where its definition requires: in an asyncio task, a thread or a subprocess."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from perdure.activity_worker.execution import invocation, patches
from perdure.activity_worker.execution.attempt import Attempt, Stage
from perdure.activity_worker.execution.interception import InterceptedExecutor
from perdure.activity_worker.execution.invocation import AttemptOutcome, convert_exception
from perdure.activity_worker.execution.process_pool import ProcessPool, Subprocess, SubprocessConfig
from perdure.activity_worker.execution.stopper import AttemptStopper, StopTimeouts
from perdure.activity_worker.execution.thread_jobs import ThreadJob
from perdure.activity_worker.execution.thread_pool import ThreadPool
from perdure.shared.context_propagation import copy_unpropagated_context

MAX_POLLING_S = 0.05  # then a thread waits for the subprocess, and also notices its exit


class AttemptExecutor:
    def __init__(
        self,
        subprocess_config: SubprocessConfig,
        on_start: Callable[[Attempt], None],
        on_end: Callable[[Attempt, AttemptOutcome], None],
    ) -> None:
        """Installs `patches`. Both callbacks run on the event loop."""
        self._loop = asyncio.get_running_loop()
        patches.install_thread_patches()
        patches.install_process_patches()
        patches.install_loop_patches(self._loop)
        self.context = copy_unpropagated_context()  # Each attempt runs in its own copy.
        self.tasks: dict[asyncio.Task[None], None] = {}
        self.processes = ProcessPool(subprocess_config, on_start)
        self._intercepted = InterceptedExecutor(self.processes.run, self.processes.kill_process)
        self.stopper = AttemptStopper(on_end, self.context)
        self._threads = ThreadPool(self._run_in_thread, self.stopper.handle_exit)
        self._on_start = on_start
        self._polled: dict[Attempt, Subprocess] = {}
        self._polling_timer: asyncio.TimerHandle | None = None

    def submit(self, attempt: Attempt) -> None:
        definition = attempt.activity.definition
        if not definition.process:  # `ProcessPool` reports the start after importing the app.
            self._on_start(attempt)
        if attempt.activity.interceptors:
            self.spawn_task(self._run_in_task(self._intercepted.run_attempt, attempt))
            return
        if definition.is_async and not definition.process:
            self.spawn_task(self._run_in_task(invocation.call_async, attempt), attempt)
            return
        # Only a thread forwards heartbeats while the event loop is blocked.
        can_poll = definition.process and attempt.task.activity.heartbeat_timeout_ms is None
        if can_poll and (process := self.processes.try_start(attempt)):
            self._poll_subprocess(attempt, process)
        else:
            self._submit_to_thread(attempt)

    def stop(self, attempt: Attempt, timeouts: StopTimeouts) -> None:
        """`on_end` is called once the attempt can run no more code."""
        if attempt.stage is Stage.RUNNING and not attempt.activity.definition.process:
            self.stopper.stop(attempt, timeouts)
        else:
            attempt.cancel()

    def spawn_task(self, coro: Coroutine[Any, Any, None], attempt: Attempt | None = None) -> None:
        """Starts `coro` eagerly. Cancelling `attempt` cancels the task."""
        task = asyncio.Task(coro, loop=self._loop, context=self.context.copy(), eager_start=True)
        if not task.done():
            self.tasks[task] = None
            task.add_done_callback(self.tasks.pop)
            if attempt is not None:
                attempt.interrupt = task.cancel

    def close(self) -> None:
        self._stop_polling()
        self.stopper.close()
        self._threads.close()
        self._intercepted.close()
        self.processes.close()

    def _submit_to_thread(self, attempt: Attempt) -> None:
        try:
            self._threads.submit(attempt)
        except RuntimeError as error:  # The operating system cannot start another thread.
            self.processes.abort_attempt(attempt)
            self.stopper.handle_exit(attempt, convert_exception(attempt, error))

    def _poll_subprocess(self, attempt: Attempt, process: Subprocess) -> None:
        """Saves two thread switches if the subprocess's first message is the outcome."""
        self._polled[attempt] = process
        self._loop.add_reader(process.descriptor, self._handle_readable, attempt)
        if self._polling_timer is None:
            self._polling_timer = self._loop.call_later(MAX_POLLING_S, self._stop_polling)

    def _handle_readable(self, attempt: Attempt) -> None:
        if self._remove_reader(attempt).poll_outcome():
            self.stopper.handle_exit(attempt, self._wait_for_subprocess(attempt))
        else:
            self._submit_to_thread(attempt)

    def _stop_polling(self) -> None:
        if self._polling_timer is not None:
            self._polling_timer.cancel()
        self._polling_timer = None
        for attempt in list(self._polled):
            self._remove_reader(attempt)
            self._submit_to_thread(attempt)

    def _remove_reader(self, attempt: Attempt) -> Subprocess:
        process = self._polled.pop(attempt)
        self._loop.remove_reader(process.descriptor)
        os.set_blocking(process.descriptor, True)  # uvloop's `add_reader` changes it
        return process

    async def _run_in_task(
        self, run_attempt: Callable[[Attempt], Awaitable[AttemptOutcome]], attempt: Attempt
    ) -> None:
        try:
            outcome = await run_attempt(attempt)
        except GeneratorExit as error:  # Thrown into a task, it skips the handler in `call_async`.
            outcome = convert_exception(attempt, error)
        self.stopper.handle_exit(attempt, outcome)

    def _run_on_loop(self, coro: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coro, self._loop).result()

    def _wait_for_subprocess(self, attempt: Attempt) -> AttemptOutcome:
        return self.context.copy().run(self.processes.run, attempt, attempt.task)

    def _run_in_thread(self, attempt: Attempt) -> AttemptOutcome:
        if attempt.activity.definition.process:
            return self._wait_for_subprocess(attempt)
        call = partial(self.context.copy().run, invocation.call_sync, attempt, self._run_on_loop)
        try:
            return ThreadJob(attempt).run(call)
        except asyncio.CancelledError:  # It was interrupted outside the activity function.
            return AttemptOutcome("cancelled")
