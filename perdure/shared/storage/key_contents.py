"""Reads the contents of any store keys in bounded pages, without interpreting them."""

from collections import deque
from collections.abc import AsyncIterator, Iterable
from hashlib import sha256
from typing import NamedTuple

import msgspec

from perdure.shared.store import CATALOG_SHARD, Scan, Store, StoredKey

FIRST_PAGE_ENTRIES = 32
MAX_PAGE_ENTRIES = 4_096
MAX_BATCH_KEYS = 256
BATCH_BYTES = 4 * 1024 * 1024


class Page(NamedTuple):
    """Consecutive entries of a key. A table is one page, in which names and values alternate."""

    key: StoredKey
    offset: int
    entries: list[bytes]

    def list_fields(self) -> list[tuple[str, bytes]]:
        return list(zip(map(bytes.decode, self.entries[::2]), self.entries[1::2], strict=True))

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.entries))


class Checksum(NamedTuple):
    entry_count: int = 0
    digest: bytes = b""


class _Cursor(NamedTuple):
    key: StoredKey
    offset: int = 0
    limit: int = FIRST_PAGE_ENTRIES
    last_entry: bytes | None = None


async def iter_page_batches(store: Store, keys: Iterable[StoredKey]) -> AsyncIterator[list[Page]]:
    """Yields each key's non-empty pages in order. Page boundaries depend only on the contents."""
    cursors, batch_size = deque(map(_Cursor, keys)), 4
    while cursors:
        batch = [cursors.popleft() for _ in range(min(batch_size, len(cursors)))]
        contents = await _read_entries(store, batch)
        pages = [Page(cursor.key, cursor.offset, contents[cursor.key]) for cursor in batch]
        for cursor, page in zip(batch, pages, strict=True):
            if cursor.key.kind != "table" and len(page.entries) == cursor.limit:
                limit = _scale_count(cursor.limit, page.size_bytes, MAX_PAGE_ENTRIES)
                offset = cursor.offset + cursor.limit
                cursors.append(_Cursor(cursor.key, offset, limit, page.entries[-1]))
        batch_bytes = sum(page.size_bytes for page in pages)
        batch_size = _scale_count(len(batch), batch_bytes, MAX_BATCH_KEYS)
        yield [page for page in pages if page.entries]


async def compute_checksums(store: Store, keys: Iterable[StoredKey]) -> dict[StoredKey, Checksum]:
    """Omits the keys that are empty in `store`."""
    checksums: dict[StoredKey, Checksum] = {}
    async for pages in iter_page_batches(store, keys):
        for key, offset, entries in pages:
            data = checksums.get(key, Checksum()).digest + msgspec.msgpack.encode(entries)
            checksums[key] = Checksum(offset + len(entries), sha256(data).digest())
    return checksums


def _scale_count(count: int, size_bytes: int, max_count: int) -> int:
    """Returns how many items should fit in `BATCH_BYTES`, if `count` items took `size_bytes`."""
    return max(1, min(count * BATCH_BYTES // max(size_bytes, 1), 4 * count, max_count))


async def _read_entries(store: Store, cursors: list[_Cursor]) -> dict[StoredKey, list[bytes]]:
    ranges, scans, table_keys, tables = {}, {}, {}, {}
    for key, offset, limit, last_entry in cursors:
        if key.kind == "log":
            ranges[key] = key.shard, key.key, offset, offset + limit
        elif key.kind == "index":
            scans[key] = Scan(key.shard, key.key, limit, above=last_entry)
        elif key.shard == CATALOG_SHARD:
            tables[key] = await store.catalog(key.key)
        else:
            table_keys[key] = key.shard, key.key
    tables.update(zip(table_keys, await store.tables([*table_keys.values()]), strict=True))
    contents = {
        key: [entry for name in sorted(table) for entry in (name.encode(), table[name])]
        for key, table in tables.items()
    }
    contents.update(zip(ranges, await store.logs([*ranges.values()]), strict=True))
    contents.update(zip(scans, await store.scan([*scans.values()]), strict=True))
    return contents
