"""Rewrites what an earlier release stored, in a live namespace. Each step is idempotent."""

import asyncio
from collections.abc import AsyncIterator

from perdure.shared.errors import OutcomeUnknown
from perdure.shared.protocol import keys
from perdure.shared.protocol.requests import IndexRun, PackHistory
from perdure.shared.protocol.state import Run
from perdure.shared.storage import packed_history
from perdure.shared.storage.store_reader import update_store_metadata
from perdure.starter.retention.retention_sweeper import CLOSED_STATUSES
from perdure.starter.rpc.session import Session
from perdure.starter.storage.archive import Archive
from perdure.starter.visibility.listing import RunFilter, scan_runs

MAX_CONCURRENT_RUNS = 256
MAX_PACK_POLLS = 600  # for one run
POLLS_PER_REQUEST = 50
PACK_POLL_INTERVAL_S = 0.1
ENTRIES_PER_READ = 64


async def pack_closed_runs(session: Session) -> int:
    """Returns how many histories were packed. The namespace must be in the current format."""
    packed_count = 0
    async for runs in _iter_batches(scan_runs(session.reader, RunFilter(CLOSED_STATUSES))):
        results = await asyncio.gather(*(_pack_history(session, run) for run in runs))
        if None in results:
            break
        packed_count += results.count(True)
    return packed_count


async def index_stored_runs(session: Session) -> int:
    """Completes the indexes of ids and of retrying runs. Returns how many runs it indexed."""
    if await session.reader.has_search_indexes():
        return 0
    run_count = 0
    async for runs in _iter_batches(scan_runs(session.reader, RunFilter())):
        requests = [IndexRun(session.generate_id(), run.workflow_id, run.run_id) for run in runs]
        await asyncio.gather(*map(session.send_or_raise, requests))
        run_count += len(runs)
    await update_store_metadata(session.reader.store, has_search_indexes=True)
    return run_count


async def index_archived_runs(archive: Archive) -> int:
    """Adds every archived run to the index that listings read, and returns how many there are."""
    run_count = 0
    async for runs in _iter_batches(archive.iter_closed_before(2**62)):
        await asyncio.gather(*map(archive.add_to_listing, runs))
        run_count += len(runs)
    return run_count


async def _iter_batches(runs: AsyncIterator[Run]) -> AsyncIterator[list[Run]]:
    batch = []
    async for run in runs:
        batch.append(run)
        if len(batch) == MAX_CONCURRENT_RUNS:
            yield batch
            batch = []
    yield batch


async def _pack_history(session: Session, run: Run) -> bool | None:
    """Returns whether the history needed packing, or None if the store packs none."""
    for poll_count in range(MAX_PACK_POLLS):
        if not await _needs_packing(session, run):
            return poll_count > 0
        if poll_count % POLLS_PER_REQUEST == 0:  # a coordinator that crashes loses its queue
            request = PackHistory(session.generate_id(), run.workflow_id, run.run_id)
            if (await session.send_request(request)).error_code is not None:
                return None
        await asyncio.sleep(PACK_POLL_INTERVAL_S)
    raise OutcomeUnknown(f"no coordinator packed run {run.run_id}; repeat `perdure migrate`")


async def _needs_packing(session: Session, run: Run) -> bool:
    """Reads in pages, because release 0.1.0 did not record the size of a history."""
    shard = await session.reader.get_shard_index(run.workflow_id)
    key, entries = keys.build_history_key(run.workflow_id, run.run_id), list[bytes]()
    while len(entries) < run.last_event_id:
        page_range = shard, key, len(entries), len(entries) + ENTRIES_PER_READ
        [page] = await session.reader.store.logs([page_range])
        entries += page
        if not page or sum(map(len, entries)) > packed_history.MAX_PACKED_HISTORY_BYTES:
            return False
    return packed_history.can_pack(entries)
