"""Runs an attempt's code in a thread, and interrupts it there.

`sys.monitoring` reports each statement and call of the functions on the thread's stack, and
the callback raises `asyncio.CancelledError` unless the thread is cleaning up. So a thread that is
blocked now, or that catches the exception, runs nothing but its handlers later.

`PyThreadState_SetAsyncExc` would raise once, at any instruction. It can skip a `finally` block, or
raise between a `with` statement's acquisition of a lock and its body, and so deadlock the process.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType

from perdure.activity_worker.execution.attempt import Stage, Subtask
from perdure.activity_worker.execution.bytecode import classify_offsets, is_calling_sleep

MAX_RAISE_COUNT = 100  # A thread that has caught this many cancellations is blocked permanently.
# These change state that other attempts share, so the exception is raised in their caller instead.
UNINTERRUPTIBLE_MODULES = (
    *("threading.", "queue.", "concurrent.futures.", "logging.", "contextlib.", "importlib."),
    "perdure.activity_worker.",
)
# These call the attempt's code, possibly after a wait.
INTERRUPTIBLE_FUNCTIONS = ("Thread.run", "Timer.run", "_call_function")
EVENTS = (sys.monitoring.events.LINE, sys.monitoring.events.CALL)

_lock = threading.Lock()
_interrupted_jobs: dict[int, ThreadJob] = {}  # by thread id


class ThreadJob(Subtask):
    """One call in one thread. The thread cannot be interrupted before or after that call."""

    _thread_id = 0
    _is_finished = False
    _is_interrupted = False
    _is_pending = False  # The thread has reached no raise point since it was last interrupted.
    _interrupts_cleanup = False
    _raise_count = 0
    _monitored_code: frozenset[CodeType] = frozenset()

    def run[T](self, function: Callable[[], T]) -> T:
        """Raises `asyncio.CancelledError` if the job is interrupted."""
        try:
            self._thread_id = threading.get_ident()
            if self._is_interrupted:
                raise asyncio.CancelledError
            return function()
        finally:
            self._is_finished = True
            if self._is_interrupted:  # `interrupt` sets this before it reads `_is_finished`.
                self._end_monitoring()
            self.detach()

    def is_cleaning_up(self) -> bool:
        return self._thread_id in self.attempt.cleanup_thread_ids

    def interrupt(self, is_final: bool) -> None:
        if not self._is_pending and (is_final or not self._is_interrupted):
            self._interrupts_cleanup = self._is_interrupted or self.is_cleaning_up()
            self._is_interrupted = self._is_pending = True
        self._monitor_stack()

    def is_stopped(self, ignore_sleep: bool, ignore_blocked: bool) -> bool:
        if not (self._is_pending and self._thread_id):
            return self._is_pending
        frame = self._monitor_stack()  # The thread may have entered a function since.
        if frame is None or ignore_blocked:
            return ignore_blocked
        # Neither a sleep nor a wait for another thread is a request in progress.
        return ignore_sleep and (frame.f_globals is vars(threading) or is_calling_sleep(frame))

    def raise_unless_cleaning_up(self, frame: FrameType) -> None:
        if frame.f_lasti not in classify_offsets(frame.f_code).raise_points:
            return
        self._is_pending = False
        self.attempt.record_cleanup()
        if not self._interrupts_cleanup and (_is_handling_cancellation() or _is_in_cleanup(frame)):
            return
        self._interrupts_cleanup = False
        self._raise_count += 1
        if self._raise_count > MAX_RAISE_COUNT:
            self._is_pending = True
            threading.Event().wait()
        raise asyncio.CancelledError

    def _monitor_stack(self) -> FrameType | None:
        """Returns the thread's innermost frame, if the job is running."""
        with _lock:
            if not self._thread_id or self._is_finished:
                return None
            _interrupted_jobs[self._thread_id] = self
            innermost_frame = sys._current_frames().get(self._thread_id)
            for frame in filter(_is_interruptible, _iter_job_frames(innermost_frame)):
                if frame.f_code not in self._monitored_code:
                    self._monitored_code |= {frame.f_code}
                    sys.monitoring.set_local_events(_get_tool_id(), frame.f_code, sum(EVENTS))
            return innermost_frame

    def _end_monitoring(self) -> None:
        with _lock:
            _interrupted_jobs.pop(self._thread_id, None)
            still_monitored = [job._monitored_code for job in _interrupted_jobs.values()]
            for code in self._monitored_code.difference(*still_monitored):
                sys.monitoring.set_local_events(_get_tool_id(), code, 0)


def list_blocked_thread_ids() -> list[int]:
    """Returns the threads that are still blocked although their attempts have ended."""
    return [id for id, job in _interrupted_jobs.copy().items() if job.attempt.stage is Stage.ENDED]


@cache
def _get_tool_id() -> int:
    tool_id = next(id for id in (3, 4, 5, 2) if sys.monitoring.get_tool(id) is None)
    sys.monitoring.use_tool_id(tool_id, "perdure worker")
    for event in EVENTS:
        sys.monitoring.register_callback(tool_id, event, _handle_event)
    return tool_id


def _handle_event(*_arguments: object) -> None:
    job = _interrupted_jobs.get(threading.get_ident())
    if job is not None and not job._is_finished:
        job.raise_unless_cleaning_up(sys._getframe(1))


def _iter_job_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_code is not ThreadJob.run.__code__:
        yield frame
        frame = frame.f_back


def _is_interruptible(frame: FrameType) -> bool:
    is_excluded = f"{frame.f_globals.get('__name__')}.".startswith(UNINTERRUPTIBLE_MODULES)
    return not is_excluded or frame.f_code.co_qualname in INTERRUPTIBLE_FUNCTIONS


def _is_in_cleanup(innermost_frame: FrameType) -> bool:
    frames = _iter_job_frames(innermost_frame)
    return any(frame.f_lasti in classify_offsets(frame.f_code).cleanup for frame in frames)


def _is_handling_cancellation() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error is not None
