"""Routes that read runs."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import batched
from typing import Annotated, Any, cast

import msgspec
from fastapi import Query, Request
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from perdure.console import parameters
from perdure.console.action_log import ActionRow
from perdure.console.child_spans import list_inherited_children, update_child_spans
from perdure.console.history_summary import EventRow, HistorySummary, HistorySummaryCache, Span
from perdure.console.parameters import ClientDep, HandleDep, RunFilters
from perdure.console.responses import JsonRouter, ResultResponse
from perdure.shared.json_output import to_json
from perdure.shared.payloads.codec import to_plain
from perdure.shared.payloads.failures import summarize_failure
from perdure.shared.payloads.payload_processor import GRAPH_WORKFLOW_NAME
from perdure.shared.protocol.state import OpenActivity, PendingTask, Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, Status
from perdure.starter import Client
from perdure.starter.records import Description, Page, RunInfo, WatchEvent
from perdure.starter.visibility.export import event_to_json
from perdure.starter.visibility.graph_state import GraphReader, GraphRun, GraphTaskState, TaskState
from perdure.starter.visibility.watch import watch_pages

MAX_CONCURRENT_READS = 50
MAX_PAGE_BYTES = 8 * 1024 * 1024
MAX_SUMMARY_LENGTH = 500
INACTIVE_TASK_STATES = ("completed", "waiting", "skipped")

router = JsonRouter(prefix="/api/runs", tags=["runs"])

Offset = Annotated[int, Query(ge=0)]
Limit = Annotated[int, Query(ge=1, le=10_000)]


class ListRunsQuery(RunFilters):
    limit: int = Field(100, ge=1, le=10_000)
    cursor: str | None = None


class RetryStatus(Struct):
    retrying: int  # the number of retrying activities
    summary: str


class RunPage(Page, kw_only=True):
    retry_statuses: dict[str, RetryStatus] = msgspec.field(name="trouble")  # by run id


class RunDescription(Description, kw_only=True):
    """`activities`, `timers` and `children` are truncated to `limit`; `open` has their counts."""

    open: dict[str, int]
    latest_run_id: str  # of this workflow id


class EventPage(Struct):
    events: list[dict[str, Any]]
    after: int | None  # the `after` parameter of the next page, if there is one


class WatchedEvent(Struct):
    run_id: str
    cursor: str
    event: dict[str, Any]


class WatchPage(Struct):
    events: list[WatchedEvent]
    cursor: str | None  # the `after` parameter of the next request; null if the workflow has closed


class RowPage[R](Struct):
    total: int
    rows: list[R]


class StackResponse(Struct):
    tasks: list[dict[str, Any]]


class GraphResponse(Struct):
    done: int
    total: int
    counts: dict[str, int]
    tasks: list[TaskState]
    omitted_count: int = msgspec.field(name="left_out")


@router.get("", name="list_runs")
async def list_runs(client: ClientDep, query: Annotated[ListRunsQuery, Query()]) -> RunPage:
    """Newest first. A page of a search may be short, or empty, and still have a cursor."""
    filters = query.to_client_filters()
    page = await client.list_page(limit=query.limit, cursor=query.cursor, **filters)
    statuses = await _read_retry_statuses(client, page.runs)
    return RunPage(**msgspec.structs.asdict(page), retry_statuses=statuses)


async def _read_retry_statuses(client: Client, runs: list[RunInfo]) -> dict[str, RetryStatus]:
    open_runs = (run for run in runs if run.status in OPEN_STATUSES)
    statuses: dict[str, RetryStatus | None] = {}
    for batch in batched(open_runs, MAX_CONCURRENT_READS, strict=False):
        results = await asyncio.gather(*(_read_retry_status(client, run) for run in batch))
        statuses.update(zip((run.run_id for run in batch), results, strict=True))
    return {run_id: status for run_id, status in statuses.items() if status}


async def _read_retry_status(client: Client, run: RunInfo) -> RetryStatus | None:
    _, items = await client.reader.get_state(run.id)
    # The decision task is the first item. Its failure counts only once the run is not running.
    failing_tasks = [
        item
        for item in items
        if isinstance(item, PendingTask)
        and item.latest_failure
        and (isinstance(item, OpenActivity) or run.status is not Status.RUNNING)
    ]
    if not failing_tasks:
        return None
    task = failing_tasks[0]
    failure = await client.payload_processor.decode_payloads(task.latest_failure)
    assert failure is not None
    summary = summarize_failure(failure)
    if isinstance(task, OpenActivity):
        summary = f"{task.scheduled_event.activity.name}, attempt {task.attempt}: {summary}"
    activity_count = sum(isinstance(item, OpenActivity) for item in failing_tasks)
    return RetryStatus(activity_count, summary[:MAX_SUMMARY_LENGTH])


@router.get("/{workflow_id}", name="describe")
async def describe_run(client: ClientDep, handle: HandleDep, limit: Limit = 100) -> RunDescription:
    """The run's state and pending operations. Failing and unserved activities are listed first."""
    run = await handle.describe()
    run.activities.sort(key=lambda item: item.served is not False and not item.last_failure)
    fields = msgspec.structs.asdict(run)
    counts = {name: len(fields[name]) for name in ("activities", "timers", "children")}
    fields |= {name: fields[name][:limit] for name in counts}
    latest_run = handle.run_id and await client.session.run_repository.find_run(run.id)
    latest_run_id = (latest_run or run).run_id
    body = msgspec.to_builtins(RunDescription(**fields, open=counts, latest_run_id=latest_run_id))
    last_failures = [activity["last_failure"] for activity in body["activities"]]
    for failure in body["failure"], body["stuck"], *last_failures:
        _decode_details(failure)
    return cast(RunDescription, body)  # A dict that encodes to the same fields.


def _decode_details(failure: dict[str, Any] | None) -> None:
    if failure is not None:
        if "details" in failure:
            failure["details"] = to_plain(failure["details"])
        for nested_failure in failure.get("cause"), *failure.get("members", ()):
            _decode_details(nested_failure)


@router.get("/{workflow_id}/result", name="result")
async def get_result(request: Request, handle: HandleDep) -> ResultResponse:
    """Waits for the workflow to close."""
    return ResultResponse(await parameters.wait_for_payload(request, handle.result()))


@router.get("/{workflow_id}/history", name="history")
async def get_events(handle: HandleDep, after: Offset = 0, limit: Limit = 1_000) -> EventPage:
    """Events with their payloads decoded. Large payloads make a page shorter than `limit`."""
    encoded_events: list[Any] = []
    size_bytes = 0
    async with aclosing(handle.history_pages(after, limit + 1)) as pages:
        async for page in pages:
            for event in page:
                if len(encoded_events) == limit or size_bytes > MAX_PAGE_BYTES:
                    return EventPage(encoded_events, after=event.id - 1)
                encoded_events.append(msgspec.Raw(to_json(event_to_json(event)).encode()))
                size_bytes += len(encoded_events[-1])
    return EventPage(encoded_events, after=None)


@router.get("/{workflow_id}/watch", name="watch")
async def wait_for_events(
    request: Request, client: ClientDep, handle: HandleDep, after: str = "", limit: Limit = 1_000
) -> WatchPage:
    """Waits for the events after the cursor `after`, across continue-as-new."""
    pages = watch_pages(client.session, handle.id, handle.run_id, after or 0)
    page = await parameters.wait_while_connected(request, _read_first_page(pages))
    events = [
        WatchedEvent(item.run_id, item.cursor, event_to_json(item.event)) for item in page[:limit]
    ]
    return WatchPage(events, events[-1].cursor if events else None)


async def _read_first_page(pages: AsyncGenerator[list[WatchEvent]]) -> list[WatchEvent]:
    async with aclosing(pages):
        return await anext(pages, [])


@router.get("/{workflow_id}/stack", name="stack")
async def get_stack(request: Request, handle: HandleDep) -> StackResponse:
    """What each of the workflow's tasks awaits, and at which source line. Requires a decider."""
    return StackResponse(await parameters.wait_while_connected(request, handle.stack()))


@router.get("/{workflow_id}/outline", name="outline")
async def list_event_rows(
    request: Request,
    client: ClientDep,
    handle: HandleDep,
    offset: Offset = 0,
    limit: Limit = 200,
    search: str = "",
    decisions: bool = True,
) -> RowPage[EventRow]:
    """One row per event. `search` matches types, names, payloads and failures, or an event id."""
    run, summary = await _get_summary(request, handle)
    rows, excerpts = summary.rows, {}
    if not decisions:
        rows = [row for row in rows if not row.type.startswith("DecisionTask")]
    if search := search.strip():
        scan = summary.get_search(search).find_excerpts(client.session, run)
        excerpts, text = await parameters.wait_while_connected(request, scan), search.casefold()
        rows = [
            row
            for row in rows
            if row.id in excerpts
            or text in f"{row.type} {row.name} {row.preview}".casefold()
            or text == str(row.id)
        ]
    page = rows[offset : offset + limit]
    return RowPage(len(rows), [replace(r, preview=excerpts.get(r.id, r.preview)) for r in page])


@router.get("/{workflow_id}/timeline", name="timeline")
async def list_spans(
    request: Request,
    client: ClientDep,
    handle: HandleDep,
    offset: Offset = 0,
    limit: Limit = 200,
    search: str = "",
    troubled: Annotated[bool, Query(description="Only failed, retried or open spans")] = False,
    event_id: Annotated[int | None, Query(description="Only the span that it opened")] = None,
    children: Annotated[bool, Query(description="Only children, also of earlier runs")] = False,
) -> RowPage[Span]:
    """One span per activity, timer, child workflow, update, signal and marker."""
    run, summary = await _get_summary(request, handle)
    spans, runs = summary.spans, client.session.run_repository
    if event_id is not None:
        spans = [span for span in spans if span.event_id == event_id]
    if children:
        spans = [span for span in spans if span.kind == "child"]
        if run.continued_from:
            spans += await list_inherited_children(runs, run.workflow_id, run.run_id)
        spans.sort(key=lambda span: not span.is_failed_retried_or_open)
    elif run.workflow.name == GRAPH_WORKFLOW_NAME:
        # A task fails by its result, although its activity completes.
        tasks = (await _read_graph(request, run.workflow_id, run.run_id)).tasks.values()
        failed_ids = {task.event_id for task in tasks if task.state == "failed"}
        for span in spans:
            if span.event_id in failed_ids and span.state == "completed":
                span.state = "failed"
    if text := search.strip().casefold():
        spans = [
            span for span in spans if text in f"{span.name} {span.workflow_id or ''}".casefold()
        ]
    await update_child_spans(runs, spans if troubled else spans[offset : offset + limit])
    if troubled:
        spans = [span for span in spans if span.is_failed_retried_or_open]
    return RowPage(len(spans), spans[offset : offset + limit])


@router.get("/{workflow_id}/actions", name="actions")
async def list_actions(
    request: Request, handle: HandleDep, offset: Offset = 0, limit: Limit = 100
) -> RowPage[ActionRow]:
    """Who started, steered or repaired the run, newest first."""
    _, summary = await _get_summary(request, handle)
    return RowPage(len(summary.actions), summary.actions[::-1][offset : offset + limit])


async def _get_summary(request: Request, handle: HandleDep) -> tuple[Run, HistorySummary]:
    cache: HistorySummaryCache = request.app.state.history_summaries
    run = await handle._get_run()
    return run, await cache.get(run)


async def _read_graph(request: Request, workflow_id: str, run_id: str | None) -> GraphRun:
    reader: GraphReader = request.app.state.get_graph_reader(workflow_id, run_id)
    return await reader.read()


@router.get("/{workflow_id}/graph", name="graph")
async def get_graph(
    request: Request,
    handle: HandleDep,
    limit: Limit = 1_000,
    state: GraphTaskState | None = None,
    search: Annotated[str, Query(description="Part of a task's id")] = "",
    task_id: Annotated[str | None, Query(description="A task that `limit` must not omit")] = None,
) -> GraphResponse:
    """Tasks without their results. If there are more than `limit`, failed and active ones stay."""
    run, text = await _read_graph(request, handle.id, handle.run_id), search.strip().casefold()
    tasks = [t for t in run.tasks.values() if state in (None, t.state) and text in t.id.casefold()]
    if len(tasks) > limit:
        tasks.sort(key=lambda task: (task.state != "failed", task.state in INACTIVE_TASK_STATES))
        if omitted_task := next((task for task in tasks[limit:] if task.id == task_id), None):
            tasks[limit - 1] = omitted_task
    listed_tasks = [replace(task, result=None) for task in tasks[:limit]]
    return GraphResponse(run.done, run.total, run.counts, listed_tasks, len(tasks[limit:]))
