"""Lists and counts the runs that match a filter, in the store and in the archive."""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from datetime import datetime
from itertools import batched
from typing import NamedTuple

from perdure.shared.protocol import keys
from perdure.shared.protocol.attributes import encode_sort_key
from perdure.shared.protocol.limits import MAX_ID_LENGTH, check_name, check_tags
from perdure.shared.protocol.search_indexes import RUN_KEY_BYTES, build_value_term
from perdure.shared.protocol.state import OpenActivity, Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, Status
from perdure.shared.storage.store_reader import StoreReader
from perdure.starter.records import Page, RunInfo, to_datetime, to_epoch_ms
from perdure.starter.storage.archive import Archive
from perdure.starter.storage.run_repository import RunRepository
from perdure.starter.visibility import search_plans
from perdure.starter.visibility.expressions import (
    Comparison,
    Condition,
    list_conjuncts,
    parse_expression,
)
from perdure.starter.visibility.index_plans import IndexScan, Intersection, Plan, WindowReader

RUNS_PER_READ = 128
# A page of a search ends early once it has examined this many index entries, or their equivalent.
MAX_PAGE_COST = 100_000
ARCHIVED_RUN_COST = 100
MAX_TIME_MS = 10**15 - 1


class RunFilter(NamedTuple):
    statuses: tuple[Status, ...] = ()  # any of these
    type: str | None = None
    tags: tuple[str, ...] = ()  # all of these
    since_ms: int | None = None  # started at or after
    until_ms: int | None = None  # started before
    where: Condition | None = None
    id_prefix: str = ""
    id_contains: str = ""
    retrying: bool = False  # it has an open activity of which an attempt has failed

    @property
    def is_search(self) -> bool:
        return bool(self.where or self.id_prefix or self.id_contains)

    @property
    def includes_continued(self) -> bool:
        """A run that continued as new is only in its status index, so no other index applies."""
        return Status.CONTINUED in self.statuses

    @property
    def includes_archived(self) -> bool:
        return not (self.retrying or OPEN_STATUSES.issuperset(self.statuses or Status))

    def matches(self, run: Run) -> bool:
        """Tests everything except the start time and `retrying`."""
        spec = run.workflow
        return (
            (run.status in self.statuses if self.statuses else run.status is not Status.CONTINUED)
            and self.type in (None, spec.name)
            and all(tag in spec.tags for tag in self.tags)
            and run.workflow_id.startswith(self.id_prefix)
            and self.id_contains in run.workflow_id
            and (
                self.where is None
                or self.where.matches({name: encode_sort_key(v) for name, v in spec.attributes})
            )
        )

    def build_clauses(self) -> list[list[str]]:
        """A matching run is in an index of each clause."""
        clauses = [list(map(keys.build_status_index_key, self.statuses))] if self.statuses else []
        if not self.includes_continued:
            clauses += [[keys.build_tag_index_key(tag)] for tag in self.tags]
            if self.type is not None:
                clauses.append([keys.build_type_index_key(self.type)])
        return clauses

    def build_plan(self, has_search_indexes: bool) -> Plan:
        operands: list[Plan] = list(map(IndexScan, self.build_clauses()))
        if self.where is not None and not self.includes_continued:
            operands.append(search_plans.plan_condition(self.where))
        if self.id_prefix and has_search_indexes and not self.includes_continued:
            operands.append(search_plans.plan_id_prefix(self.id_prefix))
        if self.retrying and has_search_indexes:
            operands.append(search_plans.plan_retrying())
        if len(operands) > 1:
            return Intersection(operands)
        return operands[0] if operands else IndexScan([keys.ALL_RUNS_INDEX])


class Checkpoint(NamedTuple):
    """A scan's progress: it has yielded every match up to `run_key`."""

    run_key: bytes  # empty at the end of the store
    run_count: int  # examined since the previous checkpoint
    cost: int


def build_run_filter(
    status: str | Iterable[str] | None = None,
    type: str | None = None,
    tags: Iterable[str] = (),
    since: datetime | None = None,
    until: datetime | None = None,
    where: str | None = None,
    id_prefix: str | None = None,
    id_contains: str | None = None,
    retrying: bool = False,
) -> RunFilter:
    statuses = [status] if isinstance(status, str) else list(status or ())
    for name in statuses:
        if name.lower() not in Status:
            raise ValueError(f"status must be one of {', '.join(Status)}, got {name!r}")
    if retrying and not statuses:
        statuses = sorted(OPEN_STATUSES)
    return RunFilter(
        tuple(dict.fromkeys(Status(name.lower()) for name in statuses)),
        None if type is None else check_name("type", type),
        check_tags(tags),
        None if since is None else to_epoch_ms(since),
        None if until is None else to_epoch_ms(until),
        None if where is None else parse_expression(where),
        _check_id_part("id_prefix", id_prefix),
        _check_id_part("id_contains", id_contains),
        retrying,
    )


def _check_id_part(label: str, text: str | None) -> str:
    return "" if text is None or text == "" else check_name(label, text, MAX_ID_LENGTH)


def _get_run_key(item: Run | Checkpoint) -> bytes:
    if isinstance(item, Checkpoint):
        return item.run_key
    return keys.encode_run_entry(item.started_ms, item.run_id, "")


def encode_cursor(last_item: Run | Checkpoint) -> str:
    return urlsafe_b64encode(_get_run_key(last_item)).decode()


def _decode_cursor(cursor: str) -> bytes:
    with suppress(ValueError):
        entry = b64decode(cursor, altchars="-_", validate=True)
        if len(keys.decode_run_entry(entry)[1]) == keys.RUN_ID_LENGTH:
            return entry
    raise ValueError(f"{cursor[:40]!r} is not a cursor from an earlier page")


def _open_scan(
    reader: StoreReader, run_filter: RunFilter, cursor: str | None, oldest_first: bool = False
) -> WindowReader:
    scan = WindowReader(reader, descending=not oldest_first)
    if run_filter.since_ms is not None:
        scan.above = keys.encode_time_prefix(max(run_filter.since_ms, 0))
    if run_filter.until_ms is not None:
        scan.below = keys.encode_time_prefix(max(run_filter.until_ms, 0))
    if cursor is not None and oldest_first:
        scan.above = max(_decode_cursor(cursor) + b"\xff", scan.above)
    elif cursor is not None:
        scan.below = min(_decode_cursor(cursor), scan.below)
    return scan


async def read_page(
    repository: RunRepository, run_filter: RunFilter, cursor: str | None, limit: int
) -> Page:
    page, cost = Page([], None), 0
    last_item: Run | Checkpoint | None = None
    async with aclosing(_scan_all(repository, run_filter, cursor)) as items:
        async for item in items:
            is_full = len(page.runs) == limit and isinstance(item, Run)
            if last_item and (is_full or (cost >= MAX_PAGE_COST and run_filter.is_search)):
                page.cursor = encode_cursor(last_item)
                page.scanned_to = to_datetime(keys.decode_run_entry(_get_run_key(last_item))[0])
                break
            if isinstance(item, Run):
                page.runs.append(RunInfo.from_run(item))
            else:
                page.scanned_count += item.run_count
                cost += item.cost
            last_item = item
    page.scanned_count = max(page.scanned_count, len(page.runs))
    return page


async def count_runs(repository: RunRepository, run_filter: RunFilter) -> int:
    """Reads only those stored runs that the indexes do not decide."""
    reader, run_count = repository.reader, 0
    if repository.archive is not None and run_filter.includes_archived:
        # A run is briefly in both, so the period that the archive covers is counted by a merge.
        end_ms = await _read_archive_end_ms(reader)
        until_ms = end_ms if run_filter.until_ms is None else min(run_filter.until_ms, end_ms)
        async for _ in scan_all_runs(repository, run_filter._replace(until_ms=until_ms)):
            run_count += 1
        run_filter = run_filter._replace(since_ms=max(run_filter.since_ms or 0, end_ms))
    scan = _open_scan(reader, run_filter, None)
    async for entries, unverified, _ in _scan_entries(scan, run_filter):
        to_read = [entry for entry in entries if entry in unverified] if unverified else []
        run_count += len(entries) - len(to_read)
        async for _ in _read_matches(scan, run_filter, to_read, unverified):
            run_count += 1
    return run_count


async def scan_all_runs(
    repository: RunRepository, run_filter: RunFilter, cursor: str | None = None
) -> AsyncGenerator[Run]:
    """Yields the runs of the store and of the archive, newest first."""
    async with aclosing(_scan_all(repository, run_filter, cursor)) as items:
        async for item in items:
            if isinstance(item, Run):
                yield item


async def scan_runs(
    reader: StoreReader,
    run_filter: RunFilter,
    cursor: str | None = None,
    *,
    oldest_first: bool = False,
) -> AsyncGenerator[Run]:
    """Omits the archive. `oldest_first` requires a filter that is not a search."""
    scan = _open_scan(reader, run_filter, cursor, oldest_first)
    async with aclosing(_scan_store(scan, run_filter)) as items:
        async for item in items:
            if isinstance(item, Run):
                yield item


async def _scan_all(
    repository: RunRepository, run_filter: RunFilter, cursor: str | None
) -> AsyncGenerator[Run | Checkpoint]:
    reader, archive = repository.reader, repository.archive
    scan = _open_scan(reader, run_filter, cursor)
    async with aclosing(_scan_store(scan, run_filter)) as stored_items:
        if archive is None or not run_filter.includes_archived:
            async for item in stored_items:
                yield item
            return
        archive_end = keys.encode_time_prefix(await _read_archive_end_ms(reader))
        archived: Run | Checkpoint | None = None
        async with aclosing(_scan_archive(archive, run_filter, scan.above, scan.below)) as older:
            async for item in stored_items:  # the last has an empty key, which drains `older`
                run_key = _get_run_key(item)
                while run_key < archive_end:
                    archived = archived or await anext(older, None)
                    if archived is None or _get_run_key(archived) < run_key:
                        break
                    if _get_run_key(archived) != run_key or not isinstance(item, Run):
                        yield archived  # otherwise the run is briefly in both
                    archived = None
                yield item


async def _read_archive_end_ms(reader: StoreReader) -> int:
    """Every archived run started before the returned time."""
    horizon = (await reader.store.catalog(keys.RETENTION_KEY)).get(keys.ARCHIVE_HORIZON_FIELD)
    return MAX_TIME_MS if horizon is None else int(horizon) + 1


async def _scan_archive(
    archive: Archive, run_filter: RunFilter, above: bytes, below: bytes
) -> AsyncGenerator[Run | Checkpoint]:
    clauses = run_filter.build_clauses() or [[keys.ALL_RUNS_INDEX]]
    for item in list_conjuncts(run_filter.where) if run_filter.where else ():
        if isinstance(item, Comparison) and item.is_equality:
            clauses.append([build_value_term(item.name, low) for low, _ in item.intervals])
    async with aclosing(archive.iter_newest_runs(clauses, above, below)) as runs:
        async for run in runs:
            if run_filter.matches(run):
                yield run
            else:
                yield Checkpoint(_get_run_key(run), 1, ARCHIVED_RUN_COST)


async def _scan_store(
    scan: WindowReader, run_filter: RunFilter
) -> AsyncGenerator[Run | Checkpoint]:
    async with aclosing(_scan_entries(scan, run_filter)) as windows:
        async for entries, unverified, checkpoint in windows:
            async for run in _read_matches(scan, run_filter, entries, unverified):
                yield run
            yield checkpoint


async def _scan_entries(
    scan: WindowReader, run_filter: RunFilter
) -> AsyncGenerator[tuple[list[bytes], frozenset[bytes], Checkpoint]]:
    """Yields run entries, and those of them that may not match. The last checkpoint has no key."""
    needs_search_indexes = run_filter.retrying or bool(run_filter.id_prefix)
    has_indexes = needs_search_indexes and await scan.reader.has_search_indexes()
    is_complete = not run_filter.includes_continued and (has_indexes or not run_filter.retrying)
    id_parts = run_filter.id_prefix, run_filter.id_contains
    async for window in scan.iter_windows(run_filter.build_plan(has_indexes)):
        entries, run_count = (
            search_plans.select_by_id(*id_parts, window.entries),
            len(window.entries),
        )
        checkpoint = Checkpoint((window.horizon or b"")[:RUN_KEY_BYTES], run_count, run_count)
        yield entries, window.unverified if is_complete else frozenset(entries), checkpoint


async def _read_matches(
    scan: WindowReader, run_filter: RunFilter, entries: list[bytes], unverified: frozenset[bytes]
) -> AsyncGenerator[Run]:
    """Tests each run again, because it may have changed since the index was read."""
    reader = scan.reader
    # The successor of a run that continued as new during the scan has an entry that it has passed.
    follows_continuations = (
        scan.descending and run_filter.until_ms is None and not run_filter.includes_continued
    )
    for batch in batched(entries, RUNS_PER_READ, strict=False):
        run_keys = [(id_, run_id) for _, run_id, id_ in map(keys.decode_run_entry, batch)]
        for entry, run in zip(batch, await reader.get_runs([*run_keys]), strict=True):
            if run and run.continued_as and follows_continuations:
                run = await reader.get_run(run.workflow_id)
            if run is None or not run_filter.matches(run):
                continue
            if not (run_filter.retrying and entry in unverified) or await _is_retrying(reader, run):
                yield run


async def _is_retrying(reader: StoreReader, run: Run) -> bool:
    _, items = await reader.get_state(run.workflow_id)
    has_failed = any(type(item) is OpenActivity and item.latest_failure for item in items)
    return has_failed and run.status in OPEN_STATUSES
