"""Computes decisions from a workflow definition and a history, without I/O or a clock.

A history is split into batches, each ending at a `DecisionTaskStarted` whose decisions were
applied. Workflow code gets the same batches and times whether it was cached or is replayed.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from perdure.decider.errors import DecisionTaskError, ThreadRequired
from perdure.decider.event_loop import anyio_compat, asyncio_compat
from perdure.decider.guard import determinism, watchdog
from perdure.decider.replay import logs, stack
from perdure.decider.replay.decision_buffer import Markers
from perdure.decider.replay.execution import Execution, ReplayRestartRequired
from perdure.decider.replay.handlers import NOT_STARTED, ValidationResults
from perdure.decider.replay.interception import NO_APP_INTERCEPTORS, WorkflowChains
from perdure.decider.replay.late_inputs import LateInputs
from perdure.decider.replay.pending_decisions import PendingDecision, is_lookup_marker
from perdure.shared.definitions import WorkflowDefinition
from perdure.shared.payloads.codec import encode
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol import events as e
from perdure.shared.protocol.builds import Gap
from perdure.shared.protocol.decisions import AnyDecision
from perdure.shared.protocol.requests import Update
from perdure.shared.protocol.value_types import FailureInfo

ESTIMATED_TASK_BYTES = 2_600
# Starting this many tasks, or parsing a graph of this size, takes about a second. A run that
# exceeds either moves to a thread.
MAX_SHARED_THREAD_TASKS = 25_000
MAX_SHARED_THREAD_INPUT_BYTES = 4 * 1024 * 1024


def _collect_subclasses(*bases: type) -> frozenset[type]:
    return frozenset(bases).union(*(_collect_subclasses(*base.__subclasses__()) for base in bases))


# Events that record a decision, those whose decision gets a result, and those that code receives.
_DECISION_EVENT_TYPES = _collect_subclasses(e.DecisionEvent, e.ExternalFailureEvent)
_INITIATING_EVENT_TYPES = _collect_subclasses(
    e.ActivityTaskScheduled,
    e.ScheduleActivityTaskFailed,
    e.TimerStarted,
    e.StartTimerFailed,
    e.InitiatedEvent,
    e.ExternalFailureEvent,
)
_DELIVERED_EVENT_TYPES = _collect_subclasses(
    e.WorkflowExecutionStarted,
    e.WorkflowExecutionForked,
    e.WorkflowExecutionSignaled,
    e.WorkflowExecutionCancelRequested,
    e.ActivityTaskClosed,
    e.ScheduleActivityTaskFailed,
    e.TimerFired,
    e.StartTimerFailed,
    e.ExternalResultEvent,
)

# By module name. Each is applied before the first batch that follows the library's import.
_LIBRARY_PATCHES = {
    "anyio": anyio_compat.install_patches,
    "loguru": logs.patch_loguru,
    "structlog": logs.patch_structlog,
}


@lru_cache(maxsize=1)
def _patch_imported_libraries(module_count: int) -> None:
    """Does nothing until `module_count` changes."""
    for name, install_patch in _LIBRARY_PATCHES.items():
        if sys.modules.get(name):
            install_patch()


@cache
def _install_process_hooks() -> None:
    """These affect the whole process, so they are installed only if it runs a workflow."""
    asyncio_compat.install_patches()
    determinism.install_guard()
    watchdog.start_watchdog()
    logs.patch_logging()


class Replay:
    """A method that runs workflow code may raise `DecisionTaskError`. Then only `close` works."""

    def __init__(
        self,
        definition: WorkflowDefinition,
        payload_processor: PayloadProcessor,
        quiet: bool = False,
        runs_in_thread: bool | None = None,
        build: str = "",
        chains: WorkflowChains = NO_APP_INTERCEPTORS,
    ) -> None:
        """If `runs_in_thread` is False, but not if None, a large run raises `ThreadRequired`.

        `build` is the key of the build that `definition` belongs to, or "" if it is unknown.
        """
        _install_process_hooks()
        self.definition = definition
        self.payload_processor = payload_processor
        self.runs_in_thread = runs_in_thread
        self.execution: Execution | None = None
        self.last_event_id = 0  # of the events fed so far
        self.decided_event_id = 0  # the end of the last batch that ran
        self.invalidated = False  # the state no longer matches the history, so it must not be used
        self.filled_inputs: Markers = {}  # from another replay, to reproduce its decisions
        self.drops_forbidden_fields = False  # as in `DecisionBuffer`
        self._late_inputs = LateInputs()
        self._quiet = quiet
        self._build = build
        self._chains = chains
        self._recording_build = ""  # of the latest `DecisionTaskCompleted` that was fed
        self._undelivered_events: list[e.Event] = []
        self._last_decisions: list[PendingDecision] = []  # of the last batch that ran
        # The completed batch whose decision events are being collected
        self._batch_end_id = 0
        self._batch_time_ms = 0
        self._decision_events: list[e.Event] = []

    def discard_undecided_events(self) -> None:
        """Drops the events after the last batch that ran, as the next task includes them again."""
        self.last_event_id = self.decided_event_id
        self._undelivered_events, self._decision_events, self._batch_end_id = [], [], 0

    def read_late_inputs(self, events: Iterable[e.Event]) -> bool:
        """Returns True if the replay has restarted, and must be fed from the first event again."""
        if not self._late_inputs.read_markers(events):
            return False
        self.close()
        self.decided_event_id, self._recording_build = 0, ""
        self.discard_undecided_events()
        return True

    def feed_events(self, events: Sequence[e.Event]) -> None:
        """Appends `events`, and replays each batch whose decision events have all arrived."""
        if self.execution is None:
            self.read_late_inputs(events)
        event: Any
        for event in events:
            if event.id <= self.last_event_id:
                continue
            self.last_event_id = event.id
            cls = type(event)
            if cls is e.DecisionTaskStarted:
                self.flush()
                self._batch_time_ms = event.time_ms
            elif cls is e.DecisionTaskCompleted:
                self._batch_end_id = event.started_event_id
                if event.build is not None:
                    self._recording_build = event.build
            else:
                if cls in _DECISION_EVENT_TYPES and not getattr(event, "initiated_event_id", 0):
                    self._decision_events.append(event)
                if cls in _DELIVERED_EVENT_TYPES:
                    self._undelivered_events.append(event)

    def flush(self) -> None:
        """Replays the last batch. Call it only when no more of its decision events can follow."""
        if not self._batch_end_id:
            return
        end_id, self._batch_end_id = self._batch_end_id, 0
        events, self._decision_events = self._decision_events, []
        markers = {event.marker_name: event.details for event in events if is_lookup_marker(event)}
        if markers:
            events = [event for event in events if not is_lookup_marker(event)]
        if end_id > self.decided_event_id:
            execution = self._run_batch(end_id, self._batch_time_ms, events, markers, (), {})
            self._last_decisions, self.decided_event_id = execution.buffer.pending_decisions, end_id
        assert self.execution is not None
        unresolved = self.execution.buffer.unresolved
        for pending, event in zip(self._last_decisions, events, strict=True):
            if type(event) in _INITIATING_EVENT_TYPES:
                unresolved[event.id] = pending
            elif type(event) is e.TimerCanceled:
                unresolved.pop(event.started_event_id, None)

    def has_ended(self) -> bool:
        return self.execution is not None and self.execution.buffer.close_decision is not None

    def has_unrecorded_inputs(self) -> bool:
        return bool(self._late_inputs.unrecorded)

    def needs_decision(self) -> bool:
        return bool(self._undelivered_events) and not self.has_ended()

    def compute_decisions(
        self,
        started_event_id: int,
        time_ms: int,
        updates: Sequence[Update] = (),
        results: ValidationResults | None = None,
        speculative: bool = False,
    ) -> list[AnyDecision]:
        """Runs the newest batch, and adds to `results` for each update that it validates.

        After `StateMutatedError`, call this on a new replay with the same `results`.
        """
        self.flush()
        previous_clock = 0, 0
        if (execution := self.execution) is not None:
            if execution.buffer.close_decision is not None:
                message = "the run's code has ended, but its close decision was rejected"
                raise DecisionTaskError("CloseRefused", message)
            previous_clock = execution.now_ms, execution.buffer.history_length
        had_events = bool(self._undelivered_events)
        markers, results = dict(self.filled_inputs), {} if results is None else results
        execution = self._run_batch(started_event_id, time_ms, None, markers, updates, results)
        buffer = execution.buffer
        if speculative and not buffer.decisions:  # the history will not record this task
            self.invalidated = had_events
            execution.now_ms, buffer.history_length = previous_clock
            return []
        if self._late_inputs.unrecorded:
            buffer.markers |= self._late_inputs.unrecorded
            buffer.decisions[:0] = self._late_inputs.take_markers()
        self._last_decisions, self.decided_event_id = buffer.pending_decisions, started_event_id
        return buffer.decisions

    def _run_batch(
        self,
        end_id: int,
        time_ms: int,
        recorded_events: list[e.Event] | None,
        markers: Markers,
        updates: Sequence[Update],
        results: ValidationResults,
    ) -> Execution:
        batch, self._undelivered_events = self._undelivered_events, []
        while batch and batch[-1].id > end_id:
            self._undelivered_events.append(batch.pop())
        self._undelivered_events.reverse()
        size_bytes = 0
        for event in batch:
            size_bytes += len(getattr(event, "result", None) or getattr(event, "input", None) or "")
        _patch_imported_libraries(len(sys.modules))
        execution = self.execution or self._create_execution(batch)
        while True:
            execution.now_ms = time_ms
            execution.suppress_logs = self._quiet or recorded_events is not None
            execution.buffer.history_bytes += size_bytes
            build = self._build if recorded_events is None else self._recording_build
            execution.buffer.recording_build = build
            execution.buffer.drops_forbidden_fields = self.drops_forbidden_fields
            execution.buffer.is_same_build = build == self._build != ""
            execution.buffer.begin_batch(end_id, recorded_events, markers)
            try:
                execution.apply_batch(batch, updates, results)
                return execution
            except ReplayRestartRequired:
                self.close()
                execution = self._create_execution(batch)
                execution.signals_first = True

    def _create_execution(self, batch: list[e.Event]) -> Execution:
        if not batch or not isinstance(started := batch[0], e.WorkflowExecutionStarted):
            message = "the history does not begin with WorkflowExecutionStarted"
            raise DecisionTaskError("BrokenHistory", message)
        if started.rules > e.REPLAY_RULES_VERSION:
            message = f"the run uses replay rules {started.rules}, which need a newer Perdure"
            raise DecisionTaskError("NewerRun", f"{message}; upgrade deciders")
        if (
            self.runs_in_thread is False
            and len(started.input or "") > MAX_SHARED_THREAD_INPUT_BYTES
        ):
            raise ThreadRequired
        self.execution = Execution(self.definition, started, self.payload_processor, self._chains)
        self._late_inputs.presets = self.filled_inputs
        self.execution.buffer.late_inputs = self._late_inputs
        if self.runs_in_thread is False:
            self.execution.max_tasks = MAX_SHARED_THREAD_TASKS
        # Also runs at exit or on collection, when `finally` blocks would run outside the workflow.
        self._tear_down = weakref.finalize(self, self.execution.tear_down)
        return self.execution

    def take_rejected_signals(self) -> tuple[tuple[int, str], ...]:
        assert self.execution is not None
        rejected = tuple(self.execution.handlers.rejected_signals)
        self.execution.handlers.rejected_signals.clear()
        return rejected

    def list_awaited_handlers(self) -> tuple[str, ...]:
        assert self.execution is not None
        return self.execution.main.list_awaited_handlers()

    def list_gaps(self) -> tuple[Gap, ...]:
        gaps = self.execution and self.execution.buffer.gaps
        return self.payload_processor.redact_gaps(gaps) if gaps else ()

    @contextmanager
    def isolate_gaps(self) -> Iterator[None]:
        """Forgets the gaps found in the block, which are a query's and not the run's."""
        run_gaps = dict(self.execution.buffer.gaps) if self.execution else {}
        yield
        if self.execution is not None:
            self.execution.buffer.gaps = run_gaps

    def run_query(
        self, name: str, payload: str | None, context: str | None = None
    ) -> str | FailureInfo:
        execution = self.execution
        if name == stack.STACK_QUERY:
            tasks = stack.describe_tasks(execution) if execution and not self.has_ended() else []
            return encode(tasks)
        if execution is None:
            return NOT_STARTED
        execution.suppress_logs, execution.buffer.recorded_events = False, None
        execution.buffer.drops_forbidden_fields = self.drops_forbidden_fields
        outcome, self.invalidated = execution.handlers.run_query(name, payload, context)
        return outcome

    def estimate_size_bytes(self) -> int:
        if (execution := self.execution) is None:
            return 0
        return execution.buffer.estimate_payload_bytes() + ESTIMATED_TASK_BYTES * len(
            execution.tasks
        )

    def close(self) -> None:
        if self.execution is not None:
            self._tear_down()
            self.execution = None
