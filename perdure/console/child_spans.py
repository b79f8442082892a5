"""Adds each child's own status to its span.

A parent's history does not record that a child is stuck or paused, or that it closed after the
parent did.
"""

import asyncio
from itertools import batched

from perdure.console.history_summary import Span
from perdure.shared.errors import WorkflowNotFound
from perdure.shared.protocol.state import OpenChild
from perdure.shared.protocol.value_types import OPEN_STATUSES
from perdure.starter.storage.run_repository import RunRepository

MAX_CONCURRENT_READS = 50


async def list_inherited_children(runs: RunRepository, workflow_id: str, run_id: str) -> list[Span]:
    """Returns the open children that an earlier run started. They have no event in this run."""
    run, items = await runs.reader.get_state(workflow_id)
    if run is None or run.run_id != run_id:
        return []
    return [
        Span(0, "child", item.name, 0, workflow_id=item.workflow_id, run_id=item.run_id)
        for item in items
        if isinstance(item, OpenChild) and item.run_id and item.parent_ref.run_id != run_id
    ]


async def update_child_spans(runs: RunRepository, spans: list[Span]) -> None:
    """Closes the span of each child that has closed, so that it is not read again."""
    open_spans = (span for span in spans if span.kind == "child" and span.state == "open")
    for batch in batched(open_spans, MAX_CONCURRENT_READS, strict=False):
        await asyncio.gather(*(_update_child_span(runs, span) for span in batch))


async def _update_child_span(runs: RunRepository, span: Span) -> None:
    assert span.workflow_id is not None
    try:
        run = await runs.get_run(span.workflow_id, span.run_id)
        last_run = await runs.follow_continuations(run)
    except WorkflowNotFound:
        span.status = None
        return
    is_unconfirmed = span.run_id is None and span.started_ms is None
    if is_unconfirmed and (run.parent is None or run.parent.initiated_event_id != span.event_id):
        return  # The id is still that of an unrelated run.
    if span.state != "open":  # The parent's closing event was applied during the reads.
        return
    span.run_id, span.status = last_run.run_id, last_run.status
    span.opened_ms = span.opened_ms or run.started_ms
    span.started_ms = span.started_ms or run.started_ms
    if last_run.status not in OPEN_STATUSES:
        span.state, span.closed_ms = last_run.status.value, last_run.closed_ms
