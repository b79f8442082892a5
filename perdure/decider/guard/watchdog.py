"""Interrupts workflow code that busy-loops or blocks, so that the process's other runs continue.

A thread samples each active loop. It counts CPU time and its own samples, not wall-clock time, so
an overloaded or suspended machine causes no timeout. To stop the code, it makes every line of the
functions on the stack raise, which also defeats `except BaseException`.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType

from perdure.decider.errors import DecisionTaskError, WorkflowAbort
from perdure.decider.event_loop.asyncio_compat import get_running_loop_or_none
from perdure.decider.event_loop.loop import WorkflowLoop, active_loops, iter_workflow_frames
from perdure.decider.guard import monitoring
from perdure.decider.source_locations import SourceLocation, list_user_locations

SAMPLE_INTERVAL_S = 0.1
CPU_TIMEOUT_S = 1.0
BLOCKED_TIMEOUT_S = 1.5
# The timeouts at a line that has timed out before.
REPEAT_CPU_TIMEOUT_S = 0.15
REPEAT_BLOCKED_TIMEOUT_S = 0.3
# A large batch or fan-out extends the CPU timeout in proportion.
EXTENSION_PER_WORK_UNIT_S = 200e-6
MAX_EXTENSION_S = 60.0
# Interrupts a blocking call. It is ignored by default, so a late one is harmless.
INTERRUPT_SIGNAL = signal.SIGURG

_INTERRUPT_EVENTS = sys.monitoring.events.LINE | sys.monitoring.events.JUMP


class DeadlockDetected(DecisionTaskError):
    """Workflow code did not yield to the event loop in time."""


@dataclass(slots=True)
class ThreadSample:
    loop: WorkflowLoop
    activation_id: int
    cpu_clock_s: float
    busy_s: float = 0.0
    blocked_s: float = 0.0


class Watchdog:
    def __init__(self) -> None:
        self._samples: dict[int, ThreadSample] = {}
        self._instrumented: set[CodeType] = set()
        self._timed_out_locations: set[SourceLocation] = set()

    def run(self) -> None:
        while True:
            time.sleep(SAMPLE_INTERVAL_S)
            samples = {}
            for thread_id, loop in active_loops.copy().items():
                with suppress(OSError):  # the thread has just ended
                    samples[thread_id] = self._sample_thread(thread_id, loop)
            self._samples = samples
            while self._instrumented and not any(s.loop.timed_out for s in samples.values()):
                code = self._instrumented.pop()
                monitoring.set_local_events(code, _INTERRUPT_EVENTS, enabled=False)

    def _sample_thread(self, thread_id: int, loop: WorkflowLoop) -> ThreadSample:
        sample, cpu_clock_s = self._samples.get(thread_id), _read_cpu_clock_s(thread_id)
        frames = list(iter_workflow_frames(sys._current_frames().get(thread_id)))
        if not sample or sample.loop is not loop or sample.activation_id != loop.activation_id:
            return ThreadSample(loop, loop.activation_id, cpu_clock_s)
        used_s, sample.cpu_clock_s = cpu_clock_s - sample.cpu_clock_s, cpu_clock_s
        if monitoring.is_importing_or_debugging(frames):
            return sample
        # Capped, because one long interval is a garbage collection or a call into compiled code.
        sample.busy_s += min(used_s, 2 * SAMPLE_INTERVAL_S)
        sample.blocked_s += SAMPLE_INTERVAL_S if used_s < SAMPLE_INTERVAL_S / 50 else 0
        locations = list_user_locations(frames)[::-1]
        is_repeat = bool(locations) and locations[-1] in self._timed_out_locations
        work_units = loop.work + len(loop.tasks)
        extension_s = min(work_units * EXTENSION_PER_WORK_UNIT_S, MAX_EXTENSION_S)
        if sample.busy_s > (REPEAT_CPU_TIMEOUT_S if is_repeat else CPU_TIMEOUT_S) + extension_s:
            problem = "ran too long without awaiting anything"
            advice = "wait with workflow.wait_until(), and compute in an activity"
        elif sample.blocked_s > (REPEAT_BLOCKED_TIMEOUT_S if is_repeat else BLOCKED_TIMEOUT_S):
            problem, advice = "blocked its thread", "use an asyncio primitive, or an activity"
        else:
            return sample
        if active_loops.get(thread_id) is loop and loop.activation_id == sample.activation_id:
            self._timed_out_locations.update(locations[-1:])
            message = f"workflow code {problem}; {advice}"
            error = DeadlockDetected("Stalled", message, locations or [loop.default_location])
            loop.error = loop.error or error
            loop.timed_out = True
            self._interrupt_thread(thread_id, locations)
        return sample

    def _interrupt_thread(self, thread_id: int, locations: list[SourceLocation]) -> None:
        for code, _ in locations:
            self._instrumented.add(code)
            monitoring.set_local_events(code, _INTERRUPT_EVENTS, enabled=True)
        has_handler = signal.getsignal(INTERRUPT_SIGNAL) is _abort_if_timed_out
        if has_handler and thread_id == threading.main_thread().ident:
            signal.pthread_kill(thread_id, INTERRUPT_SIGNAL)


def _read_cpu_clock_s(thread_id: int) -> float:
    if hasattr(time, "pthread_getcpuclockid"):
        return time.clock_gettime(time.pthread_getcpuclockid(thread_id))
    return time.process_time()


def _abort_if_timed_out(*_: object) -> None:
    """Raises only if user code is on the stack, so it never interrupts the loop's own code."""
    loop = get_running_loop_or_none()
    is_timed_out = isinstance(loop, WorkflowLoop) and loop.timed_out
    if is_timed_out and list_user_locations(iter_workflow_frames(sys._getframe())):
        raise WorkflowAbort("workflow code ran too long")


def _start_thread() -> None:
    threading.Thread(target=Watchdog().run, name="perdure-watchdog", daemon=True).start()


def start_watchdog() -> None:
    for event in sys.monitoring.events.LINE, sys.monitoring.events.JUMP:
        sys.monitoring.register_callback(monitoring.get_tool_id(), event, _abort_if_timed_out)
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(INTERRUPT_SIGNAL) is signal.SIG_DFL:
        signal.signal(INTERRUPT_SIGNAL, _abort_if_timed_out)
    _start_thread()
    os.register_at_fork(after_in_child=_start_thread)
