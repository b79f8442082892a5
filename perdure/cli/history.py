"""Commands that print events. Lines are formatted one at a time, since a history can be long."""

from contextlib import aclosing
from typing import Any

import click

from perdure.cli.base import command, connect, json_option
from perdure.cli.output import escape_text, format_cell, print_json_array, truncate_text
from perdure.cli.parameters import id_argument, run_id_option
from perdure.shared.json_output import to_json
from perdure.shared.payloads.failures import summarize_failure
from perdure.shared.protocol import events
from perdure.shared.protocol.outcomes import CLOSING_EVENT_TYPES
from perdure.starter.visibility.export import event_to_json

MAX_VALUE_WIDTH = 72
SUBJECT_FIELDS = ("signal_name", "marker_name", "name", "workflow_id", "identity")
DETAIL_FIELDS = (
    "input",
    "result",
    "details",
    "tags",
    "attributes",
    "timeout_type",
    "reason",
    "cause",
)
COLORS_BY_SUFFIX = {
    ("Failed", "TimedOut"): "red",
    ("Terminated", "Canceled"): "yellow",
    ("Completed",): "green",
}


class EventFormatter:
    """Formats one line per event. Tracks open activities, to name them in their later events."""

    def __init__(self) -> None:
        self._activity_names: dict[str, dict[int, str]] = {}  # by run id, then scheduled event id

    def format(self, event: events.AnyEvent, run_id: str = "") -> str:
        fields = event_to_json(event)
        values = [fields[name] for name in DETAIL_FIELDS if fields.get(name) is not None]
        parts = [self._get_subject(event, fields, run_id)]
        parts += [truncate_text(to_json(value), MAX_VALUE_WIDTH) for value in values]
        if failure := getattr(event, "failure", None):
            parts.append(summarize_failure(failure))
        if retry_summary := getattr(event, "retried", None):
            parts.append(f"(attempt {retry_summary.attempts})")
        if actor := fields.get("actor"):
            parts.append(f"by {actor}")
        details = escape_text(" ".join(filter(None, parts)))
        is_dim = event.type.startswith("DecisionTask")
        colors = (color for key, color in COLORS_BY_SUFFIX.items() if event.type.endswith(key))
        color = None if is_dim else next(colors, None)
        event_type = click.style(event.type.ljust(27 if details else 0), fg=color, dim=is_dim)
        timestamp = f"{format_cell(event.time)}.{event.time_ms % 1000:03}"
        return f"{event.id:>5}  {timestamp}  {event_type}  {details}".rstrip()

    def _get_subject(self, event: events.AnyEvent, fields: dict[str, Any], run_id: str) -> str:
        activity_names = self._activity_names.setdefault(run_id, {})
        if isinstance(event, CLOSING_EVENT_TYPES):
            del self._activity_names[run_id]
        match event:
            case events.WorkflowExecutionStarted():
                return event.workflow.name
            case events.ActivityTaskScheduled():
                activity_names[event.id] = event.activity.name
                return event.activity.name
            case events.ActivityTaskStarted():
                name = activity_names.get(event.scheduled_event_id, "")
                return f"{name} on {event.identity}" if event.identity else name
            case events.ActivityTaskClosed():
                return activity_names.pop(event.scheduled_event_id, "")
            case events.TimerStarted():
                return f"{event.start_to_fire_ms / 1000:,.15g} s"
        if execution := getattr(event, "execution", None):
            return str(execution.workflow_id)
        return " ".join(fields[name] for name in SUBJECT_FIELDS if fields.get(name))


@command("history")
@id_argument
@run_id_option
@json_option
async def print_history(workflow_id: str, run_id: str | None, as_json: bool) -> None:
    """Show a run's events. With --json, payloads are not truncated."""
    formatter = EventFormatter()
    async with (
        connect(store_only=True) as client,
        aclosing(client.handle(workflow_id, run_id=run_id).history_pages()) as pages,
    ):
        if as_json:
            await print_json_array([*map(event_to_json, page)] async for page in pages)
        else:
            async for page in pages:
                click.echo("\n".join(map(formatter.format, page)))


@command("watch")
@click.argument("workflow_id", metavar="[ID]", required=False)
@click.option("--after", metavar="CURSOR", help="Resume after the event that has this cursor.")
@json_option
async def stream_events(workflow_id: str | None, after: str | None, as_json: bool) -> None:
    """Stream one workflow's events from start to close, or the namespace's from now on.

    With --json, each line is an object with a cursor.
    """
    formatter = EventFormatter()
    async with connect() as client, aclosing(client.watch(workflow_id, after=after or 0)) as items:
        async for item in items:
            if as_json:
                ids = {"workflow_id": item.workflow_id, "run_id": item.run_id}
                fields = {**ids, "cursor": item.cursor, "event": event_to_json(item.event)}
                click.echo(to_json(fields))
            else:
                prefix = "" if workflow_id else f"{escape_text(item.workflow_id):<24}  "
                click.echo(prefix + formatter.format(item.event, item.run_id))
