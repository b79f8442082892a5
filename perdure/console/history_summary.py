"""Summarizes a history as one row per event and one span per step.

A history is append-only, so its summary is built once and then extended. The browser requests
only the rows that are in view.
"""

import asyncio
import functools
from collections import OrderedDict
from typing import Literal

from msgspec import Struct

from perdure.console.action_log import ActionRow, build_action_row
from perdure.console.history_search import HistorySearch
from perdure.shared.protocol import events
from perdure.shared.protocol.events import AnyEvent, Event
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import Status
from perdure.starter import Client

MAX_PREVIEW_LENGTH = 120
MAX_CACHED_SUMMARIES = 32
MAX_CACHED_SEARCHES = 2  # for each summary
MAX_CACHED_EVENTS = 500_000

type SpanKind = Literal["activity", "timer", "child", "update", "signal", "marker", "run"]

_STATES_BY_SUFFIX = {
    "Completed": "completed",
    "Fired": "completed",
    "Failed": "failed",
    "TimedOut": "timed_out",
    "Canceled": "cancelled",
    "Terminated": "terminated",
}
_RUN_EVENT_NAMES = {
    events.WorkflowExecutionCancelRequested: "cancel requested",
    events.WorkflowExecutionForked: "forked or retried",
    events.WorkflowExecutionPaused: "paused",
    events.WorkflowExecutionResumed: "resumed",
}
_NAME_FIELDS = ("signal_name", "marker_name", "activity_id", "workflow_id", "identity", "cause")
_PREVIEW_FIELDS = ("input", "result", "details", "reason", "cause", "timeout_type")


class EventRow(Struct, gc=False):
    id: int
    time_ms: int
    type: str
    name: str
    preview: str


class Span(Struct, gc=False):
    """Queued from `opened_ms`, and running from `started_ms`. `state` is "open" until it closes."""

    event_id: int
    kind: SpanKind
    name: str
    opened_ms: int
    started_ms: int | None = None
    closed_ms: int | None = None
    state: str = "open"
    started_event_id: int | None = None
    closed_event_id: int | None = None
    attempts: int = 1
    last_attempt_ms: int | None = None
    workflow_id: str | None = None  # of a child workflow
    run_id: str | None = None
    status: Status | None = None  # the child's own, while its span is open; None if it has no run

    @property
    def is_failed_retried_or_open(self) -> bool:
        return self.attempts > 1 or self.state not in ("completed", "cancelled")


class HistorySummary:
    def __init__(self, include_previews: bool) -> None:
        self.rows: list[EventRow] = []
        self.spans: list[Span] = []
        self.actions: list[ActionRow] = []
        self.lock = asyncio.Lock()
        self.get_search = functools.lru_cache(MAX_CACHED_SEARCHES)(HistorySearch)  # by text
        self._include_previews = include_previews
        self._open_spans: dict[int | str, Span] = {}  # by opening event id, or by update id

    def add(self, event: AnyEvent) -> None:
        if type(event).__name__.startswith("DecisionTask"):
            name, preview = getattr(event, "identity", None) or "", getattr(event, "cause", "")
        else:
            if actor := getattr(event, "actor", None):
                self.actions.append(build_action_row(event, actor))
            span = self._update_span(event)
            name = span.name if span else _get_name(event)
            preview = _get_preview(event)[:MAX_PREVIEW_LENGTH] if self._include_previews else ""
        self.rows.append(EventRow(event.id, event.time_ms, event.type, name, preview))

    def _update_span(self, event: AnyEvent) -> Span | None:
        """Applies `event` to its span and returns that, or None if it belongs to no span."""
        span: Span | None = None
        match event:
            case events.ActivityTaskScheduled():
                name = event.activity.name
                if not event.activity_id.isdigit():  # A graph's task id, or an SWF activity id.
                    name = f"{event.activity_id} ({name})"
                span = self._open_span(event, "activity", name)
            case events.ActivityTaskStarted():
                span = self._open_spans.get(event.scheduled_event_id)
                if span and span.started_ms is None:  # A later attempt can record its input.
                    span.started_event_id = event.id
                    span.started_ms = max(span.opened_ms, event.time_ms - event.early_ms)
            case events.ActivityTaskClosed():
                span = self._close_span(event.scheduled_event_id, event)
                if span and (retry_summary := getattr(event, "retried", None)):
                    span.attempts = retry_summary.attempts
                    span.last_attempt_ms = retry_summary.started_ms or None
            case events.TimerStarted():
                self._open_span(event, "timer", f"timer {event.timer_id}")
                span = self._start_span(event.id, event)
            case events.TimerFired() | events.TimerCanceled():
                span = self._close_span(event.started_event_id, event)
            case events.WorkflowUpdateAccepted():
                self._open_span(event, "update", event.name, event.update_id)
                span = self._start_span(event.update_id, event)
            case events.WorkflowUpdateCompleted():
                span = self._close_span(event.update_id, event, "failed" if event.failure else None)
            case events.WorkflowExecutionSignaled():
                span = self._add_instant_span(event, "signal", event.signal_name)
            case events.MarkerRecorded():
                span = self._add_instant_span(event, "marker", event.marker_name)
            case events.StartChildWorkflowExecutionInitiated():
                span = self._open_span(event, "child", event.workflow.name)
                span.workflow_id = event.workflow_id
            case events.AwaitExternalWorkflowExecutionInitiated():
                span = self._open_span(event, "child", event.workflow_id)
                span.workflow_id, span.started_ms = event.workflow_id, event.time_ms
            case events.ChildWorkflowExecutionStarted():
                if span := self._start_span(event.initiated_event_id, event):
                    span.run_id = event.execution.run_id
            case events.ChildClosedEvent():
                if span := self._close_span(event.initiated_event_id, event):
                    span.run_id = event.execution.run_id  # the last, if it continued as new
            case events.ExternalFailureEvent():
                span = self._close_span(event.initiated_event_id, event)
            case events.WorkflowExecutionResumed(cause="RETRY_NOW"):
                span = self._add_instant_span(event, "run", "retry now")
            case _ if type(event) in _RUN_EVENT_NAMES:
                span = self._add_instant_span(event, "run", _RUN_EVENT_NAMES[type(event)])
        return span

    def _open_span(self, event: Event, kind: SpanKind, name: str, key: str | None = None) -> Span:
        span = self._open_spans[key or event.id] = Span(event.id, kind, name, event.time_ms)
        self.spans.append(span)
        return span

    def _start_span(self, key: int | str, event: Event) -> Span | None:
        if span := self._open_spans.get(key):
            span.started_ms, span.started_event_id = event.time_ms, event.id
        return span

    def _close_span(self, key: int | str, event: Event, state: str | None = None) -> Span | None:
        if span := self._open_spans.pop(key, None):
            span.closed_ms, span.closed_event_id = event.time_ms, event.id
            suffixes = filter(event.type.endswith, _STATES_BY_SUFFIX)
            span.state = state or _STATES_BY_SUFFIX[next(suffixes)]
        return span

    def _add_instant_span(self, event: Event, kind: SpanKind, name: str) -> Span | None:
        self._open_span(event, kind, name)
        self._start_span(event.id, event)
        return self._close_span(event.id, event, "completed")


def _get_name(event: Event) -> str:
    spec = getattr(event, "workflow", None)
    return str(spec.name) if spec else _get_first_field(event, _NAME_FIELDS)


def _get_preview(event: Event) -> str:
    if failure := getattr(event, "failure", None):
        return f"{failure.type}: {failure.message}"
    return _get_first_field(event, _PREVIEW_FIELDS)


def _get_first_field(event: Event, field_names: tuple[str, ...]) -> str:
    return str(next(filter(None, (getattr(event, name, None) for name in field_names)), ""))


class HistorySummaryCache:
    """Caches the summaries of the most recently requested runs."""

    def __init__(self, client: Client) -> None:
        self._run_repository = client.session.run_repository
        self._include_previews = client.payload_processor.is_passthrough
        self._summaries = OrderedDict[tuple[str, str], HistorySummary]()

    async def get(self, run: Run) -> HistorySummary:
        key = run.workflow_id, run.run_id
        summary = self._summaries.pop(key, None) or HistorySummary(self._include_previews)
        self._summaries[key] = summary
        async with summary.lock:
            # Payloads stay encoded, since decoding them could fetch a blob for every event.
            async for page in self._run_repository.iter_history_pages(run, len(summary.rows) + 1):
                for event in page:
                    summary.add(event)
                await asyncio.sleep(0)  # Under `perdure dev`, the engine shares this event loop.
        while len(self._summaries) > 1 and self._is_full():
            self._summaries.popitem(last=False)
        return summary

    def _is_full(self) -> bool:
        event_count = sum(len(summary.rows) for summary in self._summaries.values())
        return len(self._summaries) > MAX_CACHED_SUMMARIES or event_count > MAX_CACHED_EVENTS
