"""Stops an attempt in stages, and reports its end only when none of its code can run.

1. The attempt is cancelled, which its code can observe.
2. After a grace period its subtasks are interrupted, unless some of its code is cleaning up.
3. After the cleanup timeout they are interrupted repeatedly, cleanup code included.
"""

import asyncio
import logging
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import NamedTuple

from perdure.activity_worker.execution.attempt import Attempt, Stage
from perdure.activity_worker.execution.invocation import AttemptOutcome
from perdure.activity_worker.execution.process_trees import ProcessTable
from perdure.activity_worker.execution.subprocess_set import SubprocessSet
from perdure.activity_worker.execution.thread_pool import ThreadPool

logger = logging.getLogger("perdure")

POLL_INTERVAL_S = 0.05
WARNING_DELAY_S = 5.0  # after the cleanup timeout


class StopTimeouts(NamedTuple):
    """Each counts from the request to stop."""

    grace_s: float
    sleep_s: float  # An interrupted thread that is sleeping is awaited for this long.
    blocked_s: float  # The same for any other C call, which may be a request in progress.
    cleanup_s: float


TIMEOUTS = {  # by the reason of a `CancelAttempt`
    "requested": StopTimeouts(1, 3, 30, 30),  # A request should end before its compensation starts.
    "timeout": StopTimeouts(1, 3, 3, 30),  # The timeout indicates that a blocked call hangs.
    "reassigned": StopTimeouts(0, 0, 0, 0.5),  # The next attempt may already be running.
    "shutdown": StopTimeouts(0.5, 1, 1, 2),
}


@dataclass(slots=True)
class Stop:
    deadlines: StopTimeouts  # by the event loop's clock
    outcome: AttemptOutcome | None = None  # set when the activity function exits
    was_interrupted: bool = False  # before the function exited, so its outcome may be wrong
    has_warned: bool = False


# Sets of processes to signal. The flag is true if their attempt could start no more processes.
type ScanRequest = list[tuple[SubprocessSet, bool]]


class AttemptStopper:
    def __init__(self, on_end: Callable[[Attempt, AttemptOutcome], None], context: Context) -> None:
        self.stops: dict[Attempt, Stop] = {}
        self._on_end = on_end
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._scanner = ThreadPool(_scan_processes, self._finish_scan)
        self._is_scanning = False
        self._poll_handle: asyncio.Handle | None = None

    def stop(self, attempt: Attempt, timeouts: StopTimeouts) -> None:
        """Another request for the same attempt can only bring its deadlines forward."""
        now_s = self._loop.time()
        deadlines = StopTimeouts(*(now_s + timeout_s for timeout_s in timeouts))
        stop = self.stops.setdefault(attempt, Stop(deadlines))
        stop.deadlines = StopTimeouts(*map(min, stop.deadlines, deadlines, strict=True))
        attempt.cancel()
        self._schedule_poll(0)

    def handle_exit(self, attempt: Attempt, outcome: AttemptOutcome) -> None:
        """Call when the activity function has exited."""
        if attempt.stage is Stage.ENDED:  # Its thread was blocked, and has woken.
            return
        if attempt.subtasks and attempt not in self.stops:
            has_failed = outcome.status in ("failed", "incompatible")
            for subtask in list(attempt.subtasks):
                if not attempt.cancelled and (subtask.is_background or not has_failed):
                    subtask.detach()
            if attempt.subtasks:
                self.stop(attempt, TIMEOUTS["timeout"])
        if self.stops and (stop := self.stops.get(attempt)):
            stop.outcome = outcome
            self._advance(attempt, stop)
        else:
            self._on_end(attempt, outcome)

    def close(self) -> None:
        self.stops.clear()
        self._scanner.close()

    def _schedule_poll(self, delay_s: float) -> None:
        if self._poll_handle is not None:
            self._poll_handle.cancel()
        self._poll_handle = self._loop.call_later(delay_s, self._poll, context=self._context)

    def _poll(self) -> None:
        if not self.stops:
            return
        self._schedule_poll(POLL_INTERVAL_S)
        request = [entry for item in list(self.stops.items()) for entry in self._advance(*item)]
        if request and not self._is_scanning:
            self._scanner.submit(request)
            self._is_scanning = True

    def _advance(self, attempt: Attempt, stop: Stop) -> ScanRequest:
        now_s, deadlines = self._loop.time(), stop.deadlines
        # Processes are last, or a thread that waits for one would continue as if it had finished.
        subtasks = sorted(attempt.subtasks, key=lambda subtask: type(subtask) is SubprocessSet)
        process_sets = [subtask for subtask in subtasks if type(subtask) is SubprocessSet]
        is_task_running = stop.outcome is None and (attempt.is_async or attempt.is_in_interceptor)
        can_run_code = is_task_running or not all(
            subtask.is_stopped(now_s >= deadlines.sleep_s, now_s >= deadlines.blocked_s)
            for subtask in subtasks[: len(subtasks) - len(process_sets)]
        )
        # A thread's job ends just before its outcome is delivered.
        is_outcome_due = stop.outcome is None and not stop.was_interrupted
        if not (can_run_code or process_sets or is_outcome_due):
            self._end_attempt(attempt, stop)
            return []
        is_final = now_s >= deadlines.cleanup_s
        is_cleaning_up = is_task_running or any(subtask.is_cleaning_up() for subtask in subtasks)
        if is_final or (now_s >= deadlines.grace_s and not is_cleaning_up):
            stop.was_interrupted |= stop.outcome is None and bool(subtasks or is_task_running)
            for subtask in subtasks:
                subtask.interrupt(is_final)
            if is_final and is_task_running and attempt.interrupt is not None:
                attempt.interrupt()
        if now_s > deadlines.cleanup_s + WARNING_DELAY_S and not stop.has_warned:
            stop.has_warned, task = True, attempt.task
            message = "attempt %d of activity %r does not stop, and is still awaited"
            logger.warning(message, task.attempt, task.activity.name)
        return [
            (processes, not can_run_code)
            for processes in process_sets
            if processes.is_interrupted or not can_run_code
        ]

    def _finish_scan(self, request: ScanRequest, empty_sets: list[SubprocessSet]) -> None:
        self._is_scanning = False
        for processes in empty_sets:
            processes.detach()

    def _end_attempt(self, attempt: Attempt, stop: Stop) -> None:
        del self.stops[attempt]
        attempt.subtasks.clear()
        if stop.was_interrupted or stop.outcome is None:
            stop.outcome = AttemptOutcome("cancelled")
        self._on_end(attempt, stop.outcome)


def _scan_processes(request: ScanRequest) -> list[SubprocessSet]:
    """Runs in a thread, and returns the sets that have ended."""
    table = ProcessTable()
    return [
        processes
        for processes, is_complete in request
        if not processes.signal_processes(table) and is_complete
    ]
