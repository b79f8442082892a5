"""Lists and counts a domain's executions, from the indexes that coordinators maintain for it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from itertools import batched

from perdure.shared.protocol import keys
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, RunRef, Status
from perdure.shared.storage.store_reader import StoreReader
from perdure.starter.visibility.index_plans import IndexScan, WindowReader
from perdure.swf.context import Context
from perdure.swf.conversions import format_execution, format_type, omit_none, to_engine_id
from perdure.swf.faults import ValidationFault
from perdure.swf.model import Call, Json, Operation
from perdure.swf.paging import decode_page_token, encode_page_token, get_page_size

CLOSE_STATUSES = {
    Status.COMPLETED: "COMPLETED",
    Status.FAILED: "FAILED",
    Status.CANCELLED: "CANCELED",
    Status.TERMINATED: "TERMINATED",
    Status.CONTINUED: "CONTINUED_AS_NEW",
    Status.TIMED_OUT: "TIMED_OUT",
}
EXCLUSIVE_FILTERS = ("executionFilter", "typeFilter", "tagFilter", "closeStatusFilter")
SCAN_BATCH_SIZE = 250
MAX_COUNT = 100_000
MAX_TIMESTAMP_MS = 10**15 - 2


def format_execution_info(run: Run) -> Json:
    is_open = run.status in OPEN_STATUSES
    info = {
        "execution": format_execution(RunRef(run.workflow_id, run.run_id)),
        "workflowType": format_type(run.workflow),
        "startTimestamp": run.started_ms / 1000,
        "closeTimestamp": None if is_open else run.closed_ms / 1000,
        "executionStatus": "OPEN" if is_open else "CLOSED",
        "closeStatus": CLOSE_STATUSES.get(run.status),
        "parent": format_execution(run.parent) if run.parent else None,
        "tagList": run.workflow.tags or None,
        "cancelRequested": run.cancel_requested,
    }
    return omit_none(info)


@dataclass(slots=True)
class IndexRange:
    """The entries of one of a domain's indexes that are strictly between `lower` and `upper`."""

    domain: str
    index: keys.DomainIndex
    lower: bytes
    upper: bytes
    descending: bool = False

    def encode_entry(self, run: Run) -> bytes:
        time_ms = run.closed_ms if self.index == "closing" else run.started_ms
        return keys.encode_run_entry(time_ms, run.run_id, run.workflow_id)


async def scan_runs(reader: StoreReader, index_range: IndexRange) -> AsyncIterator[list[Run]]:
    """Yields batches of the runs in `index_range`, merged in order across shards."""
    plan = IndexScan([keys.build_domain_index_key(index_range.domain, index_range.index)])
    bounds = index_range.lower, index_range.upper, index_range.descending
    entry_count = SCAN_BATCH_SIZE * await reader.get_shard_count()
    async for entries, _, _ in WindowReader(reader, *bounds, entry_count).iter_windows(plan):
        for batch in batched(map(keys.decode_run_entry, entries), SCAN_BATCH_SIZE, strict=False):
            runs = await reader.get_runs([(id_, run_id) for _, run_id, id_ in batch])
            yield [run for run in runs if run]


class VisibilityHandlers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.operations: dict[str, Operation] = {
            "ListOpenWorkflowExecutions": partial(self._list_executions, True),
            "ListClosedWorkflowExecutions": partial(self._list_executions, False),
            "CountOpenWorkflowExecutions": partial(self._count_executions, True),
            "CountClosedWorkflowExecutions": partial(self._count_executions, False),
        }

    async def _list_executions(self, is_open: bool, call: Call) -> Json:
        index_range, page_size = _parse_index_range(is_open, call), get_page_size(call)
        if last_entry := decode_page_token(call, bytes):
            if index_range.descending:
                index_range.upper = min(index_range.upper, last_entry)
            else:
                index_range.lower = max(index_range.lower, last_entry)
        runs: list[Run] = []
        async for batch in self._iter_matching_runs(index_range, call):
            runs += batch
            if len(runs) > page_size:
                break
        page: Json = {"executionInfos": [format_execution_info(run) for run in runs[:page_size]]}
        if len(runs) > page_size:
            page["nextPageToken"] = encode_page_token(index_range.encode_entry(runs[page_size - 1]))
        return page

    async def _count_executions(self, is_open: bool, call: Call) -> Json:
        run_count = 0
        async for batch in self._iter_matching_runs(_parse_index_range(is_open, call), call):
            run_count += len(batch)
            if run_count > MAX_COUNT:
                return {"count": MAX_COUNT, "truncated": True}
        return {"count": run_count, "truncated": False}

    async def _iter_matching_runs(
        self, index_range: IndexRange, call: Call
    ) -> AsyncIterator[list[Run]]:
        if sum(name in call for name in EXCLUSIVE_FILTERS) > 1:
            raise ValidationFault(f"At most one of {', '.join(EXCLUSIVE_FILTERS)} can be given")
        await self._context.domains.get(index_range.domain)
        if "executionFilter" in call:
            batches = self._iter_workflow_runs(call["executionFilter"]["workflowId"], index_range)
        else:
            batches = scan_runs(self._context.reader, index_range)
        async for batch in batches:
            yield [run for run in batch if _matches_filters(run, index_range.index == "open", call)]

    async def _iter_workflow_runs(
        self, swf_id: str, index_range: IndexRange
    ) -> AsyncIterator[list[Run]]:
        workflow_id = to_engine_id(index_range.domain, swf_id)
        runs = await self._context.session.run_repository.list_runs(workflow_id)
        runs_in_range = [
            run
            # A run that closes during the read may be listed twice.
            for run in {run.run_id: run for run in runs}.values()
            if run.workflow.domain == index_range.domain
            and index_range.lower < index_range.encode_entry(run) < index_range.upper
        ]
        yield sorted(runs_in_range, key=index_range.encode_entry, reverse=index_range.descending)


def _parse_index_range(is_open: bool, call: Call) -> IndexRange:
    if ("startTimeFilter" in call) == ("closeTimeFilter" in call):
        raise ValidationFault("Exactly one of startTimeFilter and closeTimeFilter must be given")
    index: keys.DomainIndex
    if "closeTimeFilter" in call:
        index, dates = "closing", call["closeTimeFilter"]
    else:
        index, dates = "open" if is_open else "closed", call["startTimeFilter"]
    lower = keys.encode_time_prefix(_to_clamped_ms(dates["oldestDate"]))
    upper = keys.encode_time_prefix(_to_clamped_ms(dates.get("latestDate", MAX_TIMESTAMP_MS)) + 1)
    return IndexRange(call["domain"], index, lower, upper, not call.get("reverseOrder", False))


def _to_clamped_ms(timestamp_s: float) -> int:
    return round(max(0, min(timestamp_s * 1000, MAX_TIMESTAMP_MS)))


def _matches_filters(run: Run, is_open: bool, call: Call) -> bool:
    if (run.status in OPEN_STATUSES) != is_open:
        return False
    if type_filter := call.get("typeFilter"):
        name, version = type_filter["name"], type_filter.get("version")
        return run.workflow.name == name and version in (None, "", run.workflow.version)
    if tag_filter := call.get("tagFilter"):
        return tag_filter["tag"] in run.workflow.tags
    status_filter = call.get("closeStatusFilter")
    return not status_filter or CLOSE_STATUSES.get(run.status) == status_filter["status"]
