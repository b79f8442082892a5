"""One run in memory: the event loop that its code sees, and the order in which events reach it."""

import asyncio
import inspect
import itertools
from collections.abc import Sequence
from contextvars import Context
from random import Random
from types import FrameType
from typing import Any, NoReturn

from msgspec.structs import replace

from perdure.decider.errors import ContinueAsNew, WorkflowAbort
from perdure.decider.event_loop.asyncio_compat import get_running_loop_or_none
from perdure.decider.event_loop.futures import is_root_task
from perdure.decider.event_loop.loop import Callback, WorkflowLoop
from perdure.decider.replay import patches, payloads
from perdure.decider.replay.activities import log_unraised_failure, run_activity
from perdure.decider.replay.cancellation import Cancellation
from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.exception_analysis import check_background_tasks
from perdure.decider.replay.handlers import Handlers, ValidationResults
from perdure.decider.replay.interception import WorkflowChains
from perdure.decider.replay.main_task import MainTask
from perdure.decider.replay.pending_decisions import PendingDecision
from perdure.decider.replay.timers import Timer
from perdure.decider.source_locations import SourceLocation
from perdure.shared.context_propagation import capture_context
from perdure.shared.definitions import ActivityDefinition, WorkflowDefinition
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol import events as e
from perdure.shared.protocol.requests import Update
from perdure.shared.protocol.value_types import DEFAULT_QUEUE

MAX_SHARED_THREAD_BYTES = 8 * 1024 * 1024  # a run that sends more in one batch moves to a thread
_ACTIVITY_FAILURE_EVENTS = (e.ActivityTaskFailed, e.ActivityTaskTimedOut)


class ReplayRestartRequired(Exception):
    """`run` ended before its first await, so it missed the signals that came with the start."""


class Execution(WorkflowLoop):
    def __init__(
        self,
        definition: WorkflowDefinition,
        started_event: e.WorkflowExecutionStarted,
        payload_processor: PayloadProcessor,
        chains: WorkflowChains,
    ) -> None:
        assert definition.function is not None
        code = inspect.unwrap(definition.function).__code__
        super().__init__((code, code.co_firstlineno))
        self.buffer = DecisionBuffer(self, payload_processor, MAX_SHARED_THREAD_BYTES)
        self.main = MainTask(self.buffer, definition, chains)
        self.handlers = Handlers(self.buffer, self.main)
        self.cancellation: Cancellation | None = None  # set once a cancel is requested
        self.started_event = started_event
        self.signals_first = False  # whether signals that came with the start precede `run`
        self.suppress_logs = False
        self.digest_key: str | None = None  # as in `Fork`
        self._first_rules_version = 0
        self._failed_steps: list[tuple[PendingDecision, e.Event]] = []
        # State of the functions in `perdure.workflow`
        self.workflow_id, self.run_id = started_event.workflow_id, started_event.run_id
        self.tags = started_event.workflow.tags
        self.attributes = started_event.workflow.attributes
        self.uuid_indexes = itertools.count(1)
        self.random: Random | None = None
        self.patches: dict[str, bool] = {}

    def apply_batch(
        self, events: list[e.Event], updates: Sequence[Update], results: ValidationResults
    ) -> None:
        """Delivers the events and updates, and runs until idle. May raise `DecisionTaskError`."""
        try:
            self.activate(self._run_batch, events, updates, results)
        except WorkflowAbort:
            assert self.error is not None
        finally:
            if self.buffer.markers and self.buffer.recorded_events is not None:
                patches.report_unknown_patches(self.buffer, self.main, self.patches)
        if self.error is not None:
            raise self.error
        if self.patches and self.buffer.recorded_events is None:
            patches.record_variables(self.buffer, self.main)

    def tear_down(self) -> None:
        """Also breaks reference cycles, which at this age only a full collection would free."""
        super().tear_down()
        self.buffer.unresolved, self.buffer.pending_decisions = {}, []
        del self.buffer, self.main, self.handlers, self.cancellation

    def _run_batch(
        self, events: list[e.Event], updates: Sequence[Update], results: ValidationResults
    ) -> None:
        buffer = self.buffer
        self.work = len(events)
        # A 0.1.0 decider applies version 1 to its own batches, whatever the run's version is.
        batch_version = e.REPLAY_RULES_VERSION if buffer.recording_build else 1
        self._first_rules_version = self._first_rules_version or batch_version
        self.rules_version = min(self._first_rules_version, batch_version)
        if events:
            self._deliver_events(events)
            self.run_until_idle()
        is_replaying = buffer.recorded_events is not None
        if is_replaying:
            self.handlers.replay_updates()
        elif updates:
            self.handlers.handle_updates(updates, results)
        if self.failed_tasks or self.uses_task_groups:
            check_background_tasks(self, None if is_replaying else self.main.task)
        if buffer.close_decision is not None:
            close_decision = self.handlers.prepare_close(buffer.close_decision)
            buffer.match_and_append(PendingDecision(close_decision), None)
        buffer.end_batch()
        if self._failed_steps and self.error is None:  # A batch that fails is run again.
            for pending, event in self._failed_steps:
                log_unraised_failure(pending, event)
            self._failed_steps.clear()

    def _deliver_events(self, events: list[e.Event]) -> None:
        """Delivers signals first, so that `run` cannot miss them, then a cancel, then results."""
        signals: list[e.WorkflowExecutionSignaled] = []
        result_events: list[e.Event] = []
        has_new_cancel = False
        for event in events:
            if type(event) is e.WorkflowExecutionSignaled:
                signals.append(event)
            elif type(event) is e.WorkflowExecutionCancelRequested:
                has_new_cancel = self.cancellation is None
            elif type(event) is e.WorkflowExecutionForked:
                self.workflow_id, self.run_id = event.workflow_id, event.run_id
                self.digest_key = event.digest_key
                if self.random is not None:
                    self.random.seed(self.run_id)
            elif event is not self.started_event:
                result_events.append(event)
        if self.main.task is None:
            self._start(signals, has_new_cancel)
        elif signals:
            self.handlers.handle_signals(signals)
        if has_new_cancel:
            self.cancellation = Cancellation(self.activation_id)
            self.main.handle_cancel_request()
            self.cancellation.deliver_to(self.main.task)
        unresolved = self.buffer.unresolved
        for event in result_events:
            event_id = _get_initiating_event_id(event)
            is_final = type(event) is not e.ChildWorkflowExecutionStarted
            if pending := unresolved.pop(event_id, None) if is_final else unresolved.get(event_id):
                pending.handle_event(event)
                if type(event) in _ACTIVITY_FAILURE_EVENTS and not self.suppress_logs:
                    self._failed_steps.append((pending, event))

    def _start(self, signals: list[e.WorkflowExecutionSignaled], has_cancel: bool) -> None:
        """Runs `run` to its first await before any handler, so that it can initialize state."""
        main, buffer = self.main, self.buffer
        if self.signals_first:
            main.start(self.started_event, lambda: self.handlers.handle_signals(signals))
        else:
            main.start(self.started_event, None)
            if signals and main.instance is not None and buffer.close_decision:
                raise ReplayRestartRequired
            if signals and (main.instance is not None or main.definition.cls is None):
                self.handlers.handle_signals(signals)
        decision = buffer.close_decision
        if has_cancel and decision and type(decision) is not d.FailWorkflowExecution:
            buffer.close_decision = d.CancelWorkflowExecution()  # no await could raise the cancel

    def handle_uncaught(self, error: BaseException, location: SourceLocation | None = None) -> None:
        if not self.main.close_on_error(error):
            super().handle_uncaught(error, location)

    def continue_as_new(
        self, decision: d.ContinueAsNewWorkflowExecution, args: Sequence[Any], caller: FrameType
    ) -> NoReturn:
        if self.read_only:
            self.reject_mutation("continue as new")
        if (cancellation := self.cancellation) is not None:
            # The next run would not receive the cancel, so it is raised here if `run` has not yet.
            task = asyncio.current_task()
            is_handler = is_root_task(task) and task is not self.main.task
            is_same_batch = cancellation.activation_id == self.activation_id
            if (is_handler and is_same_batch) or cancellation.is_pending_for(task):
                raise asyncio.CancelledError
        if self.rules_version == 1 and self.buffer.recorded_events is None and not self.evicted:
            self.handlers.require_signals_finished()
        self.main.set_continuation(decision, args, caller)
        raise ContinueAsNew

    async def schedule_activity(
        self, definition: ActivityDefinition[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """`ActivityDefinition.__call__` looks this method up on the running loop."""
        buffer, signature = self.buffer, definition.signature
        payload = payloads.encode_arguments(buffer, signature, args, kwargs)
        spec = definition.spec
        if (context := self.capture_changed_context()) is not None:
            spec = replace(spec, context=context)
        default_queue = definition.original.spec.queue if definition.function else DEFAULT_QUEUE
        is_routed = spec.queue != default_queue or context is not None
        event = await run_activity(buffer, spec, payload, signature, is_routed)
        return payloads.decode_result(buffer, event, signature)

    def capture_changed_context(self) -> str | None:
        """Returns None for the run's own context, which the coordinator adds to a step."""
        context = capture_context()
        return None if context == self.started_event.workflow.context else context

    def call_later(
        self, delay: float, callback: Callback, *args: Any, context: Context | None = None
    ) -> Timer:
        if self.read_only:
            self.reject_mutation("start a timer")
        return Timer(self.buffer, delay, callback, args, context)

    def call_at(self, when: float, *args: Any, **options: Any) -> Timer:
        return self.call_later(when - self.time(), *args, **options)


def get_current_execution() -> Execution:
    loop = get_running_loop_or_none()
    if not isinstance(loop, Execution):
        raise RuntimeError(
            "this works only inside a workflow; start one with a client, or with perdure.testing"
        )
    return loop


def _get_initiating_event_id(event: e.Event) -> int:
    """For a decision that was rejected at once, one event is both its record and its result."""
    if isinstance(event, e.ActivityTaskClosed):
        return event.scheduled_event_id
    if isinstance(event, e.TimerFired):
        return event.started_event_id
    return getattr(event, "initiated_event_id", 0) or event.id
