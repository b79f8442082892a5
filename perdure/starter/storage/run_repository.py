"""Finds a run and its history, in the store or else in the archive."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from perdure.shared.errors import WorkflowNotFound
from perdure.shared.protocol import keys
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.state import Run, decode_run
from perdure.shared.protocol.streams import StreamEntry, StreamState, decode_entry, unpack_entries
from perdure.shared.protocol.value_types import OPEN_STATUSES
from perdure.shared.storage.store_reader import StoreReader
from perdure.starter.storage.archive import Archive

LOG_PAGE_BYTES = 2 * 1024 * 1024
MAX_LOG_PAGE_ENTRIES = 2_048


class RunRepository:
    """Reads the store first. A run is archived before it leaves the store, so none is missed."""

    def __init__(self, reader: StoreReader, archive: Archive | None) -> None:
        self.reader = reader
        self.archive = archive

    async def find_run(self, workflow_id: str, run_id: str | None = None) -> Run | None:
        run = await self.reader.get_run(workflow_id, run_id)
        if run is None and self.archive is not None:
            return await self.archive.find_run(workflow_id, run_id)
        return run

    async def get_run(self, workflow_id: str, run_id: str | None = None) -> Run:
        run = await self.find_run(workflow_id, run_id)
        if run is None:
            suffix = "" if run_id is None else f" with a run {run_id!r}"
            raise WorkflowNotFound(f"there is no workflow {workflow_id!r}{suffix}")
        return run

    async def list_runs(self, workflow_id: str) -> list[Run]:
        """Returns every stored or archived run of `workflow_id`, in no particular order."""
        latest_run = await self.reader.get_run(workflow_id)
        shard = await self.reader.get_shard_index(workflow_id)
        [table] = await self.reader.store.tables([(shard, keys.build_past_runs_key(workflow_id))])
        archived_runs = await self.archive.list_runs(workflow_id) if self.archive else []
        return [*filter(None, [latest_run]), *map(decode_run, table.values()), *archived_runs]

    async def follow_continuations(self, run: Run) -> Run:
        """Returns the last run of the continue-as-new chain that contains `run`."""
        if run.continued_as is not None:
            latest_run = await self.find_run(run.workflow_id)
            if latest_run is not None and latest_run.start_request_id == run.start_request_id:
                run = latest_run
        while run.continued_as is not None:
            run = await self.get_run(run.workflow_id, run.continued_as)
        return run

    async def iter_history_pages(
        self, run: Run, first_id: int = 1, last_id: int | None = None
    ) -> AsyncIterator[list[AnyEvent]]:
        """Yields events with their payloads still encoded. Raises if any event is missing."""
        workflow_id, run_id = run.workflow_id, run.run_id
        last_id = run.last_event_id if last_id is None else min(last_id, run.last_event_id)
        async for page in self.reader.iter_history_pages(workflow_id, run_id, first_id, last_id):
            first_id += len(page)
            yield page
        if first_id <= last_id:
            archive = await self._require_archived(run)
            async for page in archive.iter_history_pages(run, first_id, last_id):
                yield page

    async def iter_stream_entries(
        self, run: Run, name: str, start: int, stop: int
    ) -> AsyncIterator[list[StreamEntry]]:
        """Yields the entries `[start:stop]`, with their payloads still encoded."""
        key = keys.build_stream_key(run.workflow_id, run.run_id, name)
        while start < stop:
            stream, packed_count = (run.streams or {})[name], _count_packed_entries(run, name)
            if start < packed_count:  # The block that has the last entry can end after `stop`.
                pages = self.iter_log_pages(run, key, start, packed_count, stream.max_entry_bytes)
                async with aclosing(pages), aclosing(unpack_entries(pages)) as blocks:
                    while start < stop and (entries := await anext(blocks, None)):
                        yield entries[: stop - start]
                        start += len(entries)
                continue
            shard = await self.reader.get_shard_index(run.workflow_id)
            tail_key = keys.build_stream_tail_key(key, packed_count)
            tail_range = shard, tail_key, start - packed_count, stop - packed_count
            [page] = await self.reader.store.logs([tail_range])
            if page:
                yield list(map(decode_entry, page))
                start += len(page)
                continue
            run = await self.get_run(run.workflow_id, run.run_id)  # The tail has been packed.
            if _count_packed_entries(run, name) < stop:
                raise _build_deleted_error(run)

    async def iter_log_pages(
        self, run: Run, key: str, start: int, stop: int, max_entry_bytes: int = 1
    ) -> AsyncGenerator[list[bytes]]:
        """Yields `[start:stop]` of a log of the run's streams. Raises if any entry is missing."""
        shard = await self.reader.get_shard_index(run.workflow_id)
        page_size = max(1, min(LOG_PAGE_BYTES // max_entry_bytes, MAX_LOG_PAGE_ENTRIES))
        while start < stop:
            page_range = shard, key, start, min(start + page_size, stop)
            [page] = await self.reader.store.logs([page_range])
            if not page:
                archive = await self._require_archived(run)
                async for page in archive.iter_log_pages(run, key, start, stop):
                    yield page
                return
            start += len(page)
            yield page

    async def _require_archived(self, run: Run) -> Archive:
        if self.archive is None or not await self.archive.find_run(run.workflow_id, run.run_id):
            raise _build_deleted_error(run)
        return self.archive


def _build_deleted_error(run: Run) -> WorkflowNotFound:
    return WorkflowNotFound(f"workflow {run.workflow_id!r} was deleted while it was read")


def _count_packed_entries(run: Run, name: str) -> int:
    stream = (run.streams or {}).get(name, StreamState())
    return stream.packed_count if run.status in OPEN_STATUSES else stream.entry_count
