"""Reads committed runs and histories directly from a store, without a coordinator."""

import asyncio
import math
from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from perdure.shared.protocol import keys, state
from perdure.shared.protocol.events import AnyEvent, decode_event
from perdure.shared.protocol.state import AnyItem, Header, Run
from perdure.shared.storage.compressed_events import (
    HistoryCodec,
    MissingAncestorError,
    is_large_event,
)
from perdure.shared.storage.packed_history import read_history_entries
from perdure.shared.store import Store, StoreError

# A new namespace has this format. An existing one keeps its own until `perdure migrate`, because
# clients of an earlier release read the store directly and no coordinator knows of them.
FORMAT_VERSION = 3
FORMAT_CHECK_INTERVAL_S = 1.0
UNFINISHED_COPY_FORMAT = 1_000_000  # above every real version, so that any release rejects it
FIRST_PAGE_EVENTS = 64
MAX_PAGE_EVENTS = 4_096
PAGE_BYTES = 8 * 1024 * 1024
MAX_PAGES_PER_READ = 64

type LogRange = tuple[int, str, int, int]  # shard, key, start, stop


class UnsupportedFormatError(Exception):
    """The store was written by a later release, or is an unfinished copy."""


class StoreMetadata(Struct, omit_defaults=True):
    format: int
    shards: int = 0
    copy_source: str | None = None  # set until `perdure copy` has verified the namespace
    # Whether every run is in the id index and the retrying index. `perdure migrate` adds old runs.
    has_search_indexes: bool = False


async def read_store_metadata(
    store: Store, create_shards: int | None = None
) -> StoreMetadata | None:
    """Returns the format version and shard count. `create_shards` initializes an empty store."""
    stored = (await store.catalog(keys.LAYOUT_KEY)).get(keys.LAYOUT_KEY)
    if stored is None:
        if create_shards is None:
            return None
        metadata = StoreMetadata(FORMAT_VERSION, create_shards, has_search_indexes=True)
        encoded = msgspec.json.encode(metadata)
        await store.swap(keys.LAYOUT_KEY, keys.LAYOUT_KEY, None, encoded)
        return await read_store_metadata(store, create_shards)
    metadata = msgspec.json.decode(stored, type=StoreMetadata)
    if metadata.copy_source is not None:
        raise UnsupportedFormatError(
            f"the namespace is an unfinished copy of {metadata.copy_source}; "
            "repeat `perdure copy` to finish it"
        )
    if metadata.format > FORMAT_VERSION:
        raise UnsupportedFormatError(
            f"the store is in format {metadata.format} and this release reads format "
            f"{FORMAT_VERSION}; upgrade Perdure"
        )
    return metadata


async def upgrade_store_format(store: Store) -> int | None:
    """Sets `FORMAT_VERSION`. Returns the previous version, or None if the store is empty."""
    previous = await update_store_metadata(store, format=FORMAT_VERSION)
    return previous.format if previous else None


async def update_store_metadata(store: Store, **changes: object) -> StoreMetadata | None:
    """Returns the previous metadata, or None if the store is empty."""
    while True:
        stored = (await store.catalog(keys.LAYOUT_KEY)).get(keys.LAYOUT_KEY)
        if (metadata := await read_store_metadata(store)) is None:
            return None
        encoded = msgspec.json.encode(msgspec.structs.replace(metadata, **changes))
        if await store.swap(keys.LAYOUT_KEY, keys.LAYOUT_KEY, stored, encoded):
            return metadata


def decode_state_table(table: dict[str, bytes]) -> tuple[Header, list[AnyItem]]:
    """Returns the header, and the pending items that are not inline in it."""
    items = [state.decode_item(item) for name, item in table.items() if name != keys.HEADER_FIELD]
    return state.decode_header(table[keys.HEADER_FIELD]) if table else Header(), items


class PageGroup(Struct):
    ranges: list[LogRange]
    pages: list[list[bytes]]  # empty unless the read succeeded
    is_finished: asyncio.Event


class StoreReader:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._shard_count = 0
        self._page_group: PageGroup | None = None  # the one that other reads can still join
        self._has_search_indexes = False
        self._format = 0
        self._format_checked_s = -math.inf

    async def has_format(self, version: int) -> bool:
        """Whether records of the format `version` may be written. It notices `perdure migrate`."""
        if self._format < version:
            now_s = asyncio.get_running_loop().time()
            if now_s >= self._format_checked_s + FORMAT_CHECK_INTERVAL_S:
                metadata = await read_store_metadata(self.store)
                self._format, self._format_checked_s = metadata.format if metadata else 0, now_s
        return self._format >= version

    async def has_search_indexes(self) -> bool:
        if not self._has_search_indexes and (metadata := await read_store_metadata(self.store)):
            self._has_search_indexes = metadata.has_search_indexes
        return self._has_search_indexes

    async def get_shard_count(self) -> int:
        """Returns 1 until a coordinator initializes the store, so that reads find nothing."""
        if not self._shard_count and (metadata := await read_store_metadata(self.store)):
            self._shard_count = metadata.shards
        return self._shard_count or 1

    async def get_shard_index(self, workflow_id: str) -> int:
        return keys.compute_shard_index(workflow_id, await self.get_shard_count())

    async def get_runs(self, run_keys: list[tuple[str, str | None]]) -> list[Run | None]:
        """Each key is (workflow id, run id). A run id of None selects the latest run."""
        shard_count = await self.get_shard_count()
        shards = {id_: keys.compute_shard_index(id_, shard_count) for id_, _ in run_keys}
        headers = await self.store.fields(
            [(shards[id_], keys.build_state_key(id_), keys.HEADER_FIELD) for id_, _ in run_keys]
        )
        runs = [state.decode_header(header).run if header else None for header in headers]
        past_run_fields = {
            index: (shards[id_], keys.build_past_runs_key(id_), run_id)
            for index, ((id_, run_id), run) in enumerate(zip(run_keys, runs, strict=True))
            if run_id is not None and (run is None or run.run_id != run_id)
        }
        if past_run_fields:
            records = await self.store.fields(list(past_run_fields.values()))
            for index, record in zip(past_run_fields, records, strict=True):
                runs[index] = state.decode_run(record) if record else None
        return runs

    async def get_run(self, workflow_id: str, run_id: str | None = None) -> Run | None:
        return (await self.get_runs([(workflow_id, run_id)]))[0]

    async def get_state_tables(self, workflow_ids: list[str]) -> list[dict[str, bytes]]:
        return await self.store.tables(
            [(await self.get_shard_index(id_), keys.build_state_key(id_)) for id_ in workflow_ids]
        )

    async def get_state(self, workflow_id: str) -> tuple[Run | None, list[AnyItem]]:
        """Returns the latest run and its pending items."""
        [table] = await self.get_state_tables([workflow_id])
        header, items = decode_state_table(table)
        return header.run, sorted([*header.inline_items, *items], key=lambda item: item.key)

    async def iter_history_pages(
        self, workflow_id: str, run_id: str, first_id: int, last_id: int, is_large: bool = False
    ) -> AsyncIterator[list[AnyEvent]]:
        """Yields the stored events of the inclusive id range, in pages of about `PAGE_BYTES`.

        With `is_large`, the first page is one event, because the usual one could far exceed that.
        """
        shard = await self.get_shard_index(workflow_id)
        key = keys.build_history_key(workflow_id, run_id)
        codec = HistoryCodec(self.store, shard, key)
        start, page_size = first_id - 1, 1 if is_large else FIRST_PAGE_EVENTS
        while start < last_id:
            stop = min(start + page_size, last_id)
            entries = await self._read_page((shard, key, start, stop))
            if not entries:
                return
            if any(map(is_large_event, entries)):
                try:
                    async for page in _iter_expanded_pages(codec, entries):
                        yield page
                except MissingAncestorError:
                    return
            else:
                yield [decode_event(entry) for entry in entries]
            start += len(entries)
            estimated_page_size = PAGE_BYTES * len(entries) // sum(map(len, entries))
            page_size = max(1, min(estimated_page_size, 4 * page_size, MAX_PAGE_EVENTS))

    async def get_events(
        self, workflow_id: str, run_id: str, first_id: int, last_id: int
    ) -> list[AnyEvent]:
        pages = self.iter_history_pages(workflow_id, run_id, first_id, last_id)
        return [event async for page in pages for event in page]

    async def _read_page(self, log_range: LogRange) -> list[bytes]:
        """Reads that begin in one event loop iteration share a round trip, which the first makes.

        If that fails or is cancelled, each reads alone, so no history affects another.
        """
        group = self._page_group
        if group is not None and len(group.ranges) < MAX_PAGES_PER_READ:
            index = len(group.ranges)
            group.ranges.append(log_range)
            await group.is_finished.wait()
        else:
            index, group = 0, PageGroup([log_range], [], asyncio.Event())
            await self._read_group(group)
        if group.pages:
            return group.pages[index]
        return (await read_history_entries(self.store, [log_range]))[0]

    async def _read_group(self, group: PageGroup) -> None:
        self._page_group = group
        try:
            try:
                await asyncio.sleep(0)
            finally:
                if self._page_group is group:
                    self._page_group = None
            group.pages = await read_history_entries(self.store, group.ranges)
        except StoreError:
            if len(group.ranges) == 1:
                raise
        finally:
            group.is_finished.set()


async def _iter_expanded_pages(
    codec: HistoryCodec, entries: list[bytes]
) -> AsyncIterator[list[AnyEvent]]:
    """A few kilobytes of deltas can expand to many pages."""
    page, page_bytes = [], 0
    for stored_entry in entries:
        entry = await codec.expand_entry(stored_entry)
        page.append(decode_event(entry))
        if (page_bytes := page_bytes + len(entry)) >= PAGE_BYTES:
            yield page
            page, page_bytes = [], 0
    if page:
        yield page
