"""Copies a namespace from one store to another, key by key, without interpreting its records.

The destination's layout record marks the copy as unfinished until it is verified, so that no role
runs a partial copy. A repeated copy keeps the keys that still match the source, and replaces the
rest. The source is never written.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from perdure.coordinator.cluster.shard import decode_fence
from perdure.shared import backends
from perdure.shared.config.settings import Settings
from perdure.shared.config.urls import parse_scheme, remove_secrets
from perdure.shared.errors import PerdureError
from perdure.shared.protocol import keys
from perdure.shared.runtime import Timing
from perdure.shared.storage.key_contents import Page, compute_checksums, iter_page_batches
from perdure.shared.storage.store_reader import (
    UNFINISHED_COPY_FORMAT,
    StoreMetadata,
    read_store_metadata,
)
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.store import CATALOG_SHARD, Commit, Store, StoredKey

FENCE_POLL_INTERVAL_S = 0.25
LAYOUT = StoredKey("table", CATALOG_SHARD, keys.LAYOUT_KEY)
# The catalog tables, up to the first colon, that roles write when they start. A destination that
# has only these has never had a run, and is replaced.
REPLACEABLE_CATALOG_KEYS = (
    *(keys.WORKFLOW_TYPES_KEY, keys.RETENTION_KEY, keys.BUILDS_KEY, keys.HASH_SEED_KEY),
    *("manifest", "client-signatures", "console", keys.MEMORY_SAMPLES_KEY),
)

# Takes the phase, the count of keys that it has handled, and their total if that is known.
type ProgressCallback = Callable[[str, int, int | None], None]


class CopyError(PerdureError):
    """The copy was rejected, or did not match its source."""


@dataclass(frozen=True)
class Endpoint:
    store: Store
    location: str  # the path, or the URL without credentials and options
    is_locked: bool = False  # no coordinator can use it while it is open


@dataclass
class CopyResult:
    shard_count: int
    verified_key_count: int = 0
    written_key_count: int = 0


async def copy_namespace(
    source: str, destination: str, settings: Settings, report_progress: ProgressCallback
) -> CopyResult:
    """Copies `settings.namespace`. Each store is a URL, or the path of an embedded file."""
    if _normalize_location(source) == _normalize_location(destination):
        raise CopyError("SOURCE and DESTINATION are the same store")
    async with _open_endpoint("SOURCE", source, settings.namespace, must_exist=True) as origin:
        metadata = await read_store_metadata(origin.store)
        if metadata is None:
            raise CopyError(f"SOURCE has no namespace {settings.namespace!r}; check --namespace")
        fences = await _read_idle_fences("SOURCE", origin, metadata.shards)
        # A copied log has other rows, so it could not be truncated to its committed length.
        if any(await origin.store.tables([(i, keys.AHEAD_LOGS_KEY) for i in range(len(fences))])):
            raise CopyError(
                "SOURCE has an interrupted large commit; start and stop a coordinator on it first"
            )
        async with _open_endpoint("DESTINATION", destination, settings.namespace) as target:
            await backends.require_durable(target.store, settings)
            return await NamespaceCopier(origin, target, fences, report_progress).run()


def _normalize_location(location: str) -> str:
    return location if parse_scheme(location) else str(Path(location).expanduser().resolve())


@contextlib.asynccontextmanager
async def _open_endpoint(
    label: str, location: str, namespace: str, must_exist: bool = False
) -> AsyncIterator[Endpoint]:
    if parse_scheme(location):
        store = await backends.connect_store(location, namespace, label)
        endpoint = Endpoint(store, remove_secrets(location))
    elif "@" in location and ":" in location:  # Its text must not become a file name or a message.
        raise CopyError(f"{label} is malformed; expected scheme://user:password@host, or a path")
    else:
        path = _normalize_location(location)
        try:
            if must_exist:
                await SqliteStore(path, namespace).close()
            endpoint = Endpoint(SqliteStore(path, namespace, create=True), path, is_locked=True)
        except backends.StoreMissingError:
            raise CopyError(f"{label} is not a URL, and there is no database at {path}") from None
        except backends.StoreLockedError as error:
            raise CopyError(f"{label} is in use: {error}; stop it first") from None
    try:
        yield endpoint
    finally:
        await endpoint.store.close()


async def _read_idle_fences(label: str, endpoint: Endpoint, shard_count: int) -> list[bytes]:
    """Raises if a coordinator renews a lease. One that crashed still owns its shards' fences."""
    fences = await endpoint.store.fences(shard_count)
    owned = [fence for fence in map(decode_fence, fences) if fence.owner]
    if owned and not endpoint.is_locked:
        lease_s = Timing().lease_duration_s + max(fence.extra_s for fence in owned)
        for _ in range(round(lease_s / FENCE_POLL_INTERVAL_S)):
            await asyncio.sleep(FENCE_POLL_INTERVAL_S)
            if await endpoint.store.fences(shard_count) != fences:
                raise CopyError(f"{label} is in use by a coordinator; stop every coordinator first")
    return fences


async def _iter_data_keys(store: Store) -> AsyncIterator[list[StoredKey]]:
    async for page in store.iter_keys():
        yield [key for key in dict.fromkeys(page) if key != LAYOUT]


async def _read_layout(store: Store) -> bytes | None:
    return (await store.catalog(keys.LAYOUT_KEY)).get(keys.LAYOUT_KEY)


class NamespaceCopier:
    def __init__(
        self,
        source: Endpoint,
        destination: Endpoint,
        source_fences: list[bytes],
        report_progress: ProgressCallback,
    ) -> None:
        self._source, self._destination = source, destination
        self._source_fences = source_fences
        self._report_progress = report_progress
        self._result = CopyResult(len(source_fences))
        self._fence = secrets.token_bytes(16)  # rejects the commits of any other copy
        self._key_count: int | None = None

    async def run(self) -> CopyResult:
        source, destination = self._source.store, self._destination.store
        self._key_count = sum([len(page) async for page in self._iter_keys("listing", source)])
        layout, old_layout = await _read_layout(source), await _read_layout(destination)
        shard_count = len(self._source_fences)
        marker = msgspec.json.encode(
            StoreMetadata(UNFINISHED_COPY_FORMAT, shard_count, self._source.location)
        )
        if old_layout != marker:
            if old_layout == layout and await self._is_finished():
                return self._result
            await self._require_unused_destination(old_layout)
            await self._swap_field(keys.LAYOUT_KEY, keys.LAYOUT_KEY, old_layout, marker)
        old_fences = await destination.fences(shard_count)
        await self._commit([Commit(i, fence, self._fence) for i, fence in enumerate(old_fences)])

        async for page in self._iter_keys("checking", destination):
            await self._delete_mismatched_keys(page)
        async for page in self._iter_keys("copying", source):
            await self._write_missing_keys(page)
        mismatched_key = await self._find_mismatched_key()
        if await source.fences(shard_count) != self._source_fences:
            raise CopyError(
                "a coordinator used SOURCE during the copy; stop it and repeat the copy"
            )
        if mismatched_key is not None:
            raise CopyError(
                f"{_describe_key(mismatched_key)} differs between SOURCE and DESTINATION; "
                "stop every process that uses either, and repeat the copy"
            )

        await self._commit([Commit(i, self._fence, f) for i, f in enumerate(self._source_fences)])
        await self._swap_field(keys.LAYOUT_KEY, keys.LAYOUT_KEY, marker, layout)
        return self._result

    async def _is_finished(self) -> bool:
        fences = await self._destination.store.fences(len(self._source_fences))
        return fences == self._source_fences and await self._find_mismatched_key() is None

    async def _require_unused_destination(self, layout: bytes | None) -> None:
        if layout is not None:
            metadata = msgspec.json.decode(layout, type=StoreMetadata)
            if metadata.copy_source is not None:
                raise CopyError(
                    f"DESTINATION has an unfinished copy of another source, {metadata.copy_source}"
                )
            await read_store_metadata(self._destination.store)  # rejects a newer format
            await _read_idle_fences("DESTINATION", self._destination, metadata.shards)
        async for page in _iter_data_keys(self._destination.store):
            for key in page:
                prefix = key.key.partition(":")[0]
                if key.shard != CATALOG_SHARD or prefix not in REPLACEABLE_CATALOG_KEYS:
                    raise CopyError(
                        f"DESTINATION has other data in this namespace, such as "
                        f"{_describe_key(key)}; use a store in which the namespace is empty"
                    )

    async def _iter_keys(self, phase: str, store: Store) -> AsyncIterator[list[StoredKey]]:
        total, done_count = self._key_count if store is self._source.store else None, 0
        async for page in _iter_data_keys(store):
            yield page
            done_count += len(page)
            self._report_progress(phase, done_count, total)
            await asyncio.sleep(0)  # SQLite never suspends, so Ctrl-C would have no effect.

    async def _find_mismatched_key(self) -> StoredKey | None:
        source, destination = self._source.store, self._destination.store
        async for page in self._iter_keys("verifying", source):
            expected = await compute_checksums(source, page)
            actual = await compute_checksums(destination, page)
            if expected != actual:
                return next(key for key in page if expected.get(key) != actual.get(key))
        async for page in self._iter_keys("checking", destination):
            if extra_keys := set(page) - (await compute_checksums(source, page)).keys():
                return min(extra_keys)
        self._result.verified_key_count = self._key_count or 0
        return None

    async def _delete_mismatched_keys(self, page: list[StoredKey]) -> None:
        expected = await compute_checksums(self._source.store, page)
        actual = await compute_checksums(self._destination.store, page)
        mismatched = [key for key in actual if actual[key] != expected.get(key)]
        commits = _CommitBuilder(self._fence)
        for key in mismatched:
            if key.kind == "log":
                commits[key.shard].drops.append((key.key, actual[key].entry_count))
        await self._commit([*commits.values()])
        others = [key for key in mismatched if key.kind != "log"]
        async for pages in iter_page_batches(self._destination.store, others):
            await self._write_pages(pages, is_removal=True)

    async def _write_missing_keys(self, page: list[StoredKey]) -> None:
        existing = await compute_checksums(self._destination.store, page)
        missing = [key for key in page if key not in existing]
        async for pages in iter_page_batches(self._source.store, missing):
            if reason := await self._destination.store.nearly_full():
                raise CopyError(f"DESTINATION is full: {reason}; add space and repeat the copy")
            await self._write_pages(pages, is_removal=False)
        self._result.written_key_count += len(missing)

    async def _write_pages(self, pages: list[Page], is_removal: bool) -> None:
        commits = _CommitBuilder(self._fence)
        for page in pages:
            kind, shard, key = page.key
            if shard == CATALOG_SHARD:
                for name, value in page.list_fields():
                    old_value, new_value = (value, None) if is_removal else (None, value)
                    await self._swap_field(key, name, old_value, new_value)
            elif kind == "log":
                commits[shard].appends.append((key, page.offset, page.entries))
            elif kind == "index":
                changes = commits[shard].index_removes if is_removal else commits[shard].index_adds
                changes += [(key, entry) for entry in page.entries]
            elif is_removal:
                commits[shard].removes += [(key, name) for name, _ in page.list_fields()]
            else:
                commits[shard].puts += [(key, *field) for field in page.list_fields()]
        await self._commit([*commits.values()])

    async def _commit(self, commits: list[Commit]) -> None:
        if commits and not all(await self._destination.store.commit(commits)):
            raise _build_conflict_error()

    async def _swap_field(
        self, key: str, name: str, expected: bytes | None, value: bytes | None
    ) -> None:
        if not await self._destination.store.swap(key, name, expected, value):
            raise _build_conflict_error()


class _CommitBuilder(dict[int, Commit]):
    """Creates a shard's commit on first access. The commit leaves `fence` unchanged."""

    def __init__(self, fence: bytes) -> None:
        self._fence = fence

    def __missing__(self, shard: int) -> Commit:
        return self.setdefault(shard, Commit(shard, self._fence, self._fence))


def _build_conflict_error() -> CopyError:
    return CopyError("another process wrote to DESTINATION; stop it and repeat the copy")


def _describe_key(key: StoredKey) -> str:
    return f"the {'catalog table' if key.shard == CATALOG_SHARD else key.kind} {key.key!r}"
