"""The embedded store: one SQLite file, or the same in memory.

Statements run on the event loop's thread, because in another thread each row would wait for the
GIL. Only COMMIT, which flushes to disk, moves to a thread, if it is slower than the thread switch.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from perdure.shared.storage.stores.log_rows import pack_log_rows, unpack_log_rows
from perdure.shared.storage.stores.sqlite_file import connect_file, connect_memory
from perdure.shared.store import CATALOG_SHARD, Commit, KeyKind, Scan, StoredKey, StoreError

MEMORY_PATH = ":memory:"
MAX_INLINE_FLUSH_S = 0.002
RESERVED_DISK_BYTES = 64 * 1024 * 1024
KEYS_PER_PAGE = 1_000
SQL_TABLES: dict[KeyKind, str] = {"log": "logs", "table": "fields", "index": "indexes"}

_KEY = "namespace = ? AND shard = ? AND key = ?"
_INSERT_FENCE = "INSERT OR IGNORE INTO fences (fence, namespace, shard) VALUES (?, ?, ?)"
_UPDATE_FENCE = "UPDATE fences SET fence = ? WHERE namespace = ? AND shard = ? AND fence = ?"
_DROP_LOG = f"DELETE FROM logs WHERE {_KEY}"
_TRUNCATE_LOG = f"{_DROP_LOG} AND stop > ?"
_APPEND_LOG = "INSERT INTO logs VALUES (?, ?, ?, ?, ?)"
_REMOVE_FIELD = f"DELETE FROM fields WHERE {_KEY} AND name = ?"
_PUT_FIELD = (
    "INSERT INTO fields VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
)
_UNINDEX = f"DELETE FROM indexes WHERE {_KEY} AND entry = ?"
_INDEX = "INSERT OR IGNORE INTO indexes VALUES (?, ?, ?, ?)"


class SqliteStore:
    """With `create`, creates the file if needed and locks it, or raises `StoreLockedError`.

    Otherwise it opens the file without the lock, or raises `StoreMissingError`. With the path
    ":memory:" it uses no file, thread or clock.
    """

    truncates_logs = True

    def __init__(
        self, path: str | os.PathLike[str], namespace: str = "default", *, create: bool = False
    ) -> None:
        self._path = None if path == MEMORY_PATH else Path(path).resolve()
        self._namespace = namespace
        self._lock = asyncio.Lock()
        self._mean_flush_s = 0.0  # an exponential moving average
        with contextlib.ExitStack() as cleanup:
            if self._path is None:
                self._db = cleanup.enter_context(contextlib.closing(connect_memory()))
            else:
                try:
                    self._db = connect_file(self._path, create, cleanup)
                except (sqlite3.Error, OSError) as error:
                    raise self._build_store_error(error) from error
                self._executor = cleanup.enter_context(ThreadPoolExecutor(1, "perdure-flush"))
            self._cleanup = cleanup.pop_all()

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        def write() -> list[bool]:
            matched = [self._swap_fence(commit) for commit in commits]
            self._apply_commits(list(itertools.compress(commits, matched)))
            return matched

        return await self._write(write)

    async def fences(self, shard_count: int) -> list[bytes]:
        query = "SELECT shard, fence FROM fences WHERE namespace = ?"
        fences = await self._read(lambda: dict(self._db.execute(query, (self._namespace,))))
        return [fences.get(shard, b"") for shard in range(shard_count)]

    async def tables(self, keys: Sequence[tuple[int, str]]) -> list[dict[str, bytes]]:
        query = f"SELECT name, value FROM fields WHERE {_KEY}"
        return await self._read(
            lambda: [dict(self._db.execute(query, (self._namespace, *key))) for key in keys]
        )

    async def fields(self, keys: Sequence[tuple[int, str, str]]) -> list[bytes | None]:
        return await self._read(lambda: [self._read_field(*key) for key in keys])

    async def logs(self, ranges: Sequence[tuple[int, str, int, int]]) -> list[list[bytes]]:
        return await self._read(lambda: [self._read_log(*log_range) for log_range in ranges])

    async def scan(self, scans: Sequence[Scan]) -> list[list[bytes]]:
        return await self._read(lambda: [self._scan_index(scan) for scan in scans])

    async def catalog(self, key: str) -> dict[str, bytes]:
        return (await self.tables([(CATALOG_SHARD, key)]))[0]

    async def swap(self, key: str, name: str, expected: bytes | None, value: bytes | None) -> bool:
        def write() -> bool:
            if self._read_field(CATALOG_SHARD, key, name) != expected:
                return False
            field_key = (self._namespace, CATALOG_SHARD, key, name)
            if value is None:
                self._db.execute(_REMOVE_FIELD, field_key)
            else:
                self._db.execute(_PUT_FIELD, (*field_key, value))
            return True

        return await self._write(write)

    async def iter_keys(self) -> AsyncIterator[list[StoredKey]]:
        for kind in SQL_TABLES:
            page = [StoredKey(kind, CATALOG_SHARD - 1, "")]
            while page := await self._read(partial(self._list_keys, page[-1])):
                yield page

    async def nearly_full(self) -> str | None:
        if self._path is None:
            return None
        try:
            free_bytes = shutil.disk_usage(self._path.parent).free
        except OSError as error:
            raise self._build_store_error(error) from error
        if free_bytes >= RESERVED_DISK_BYTES:
            return None
        return f"the disk that holds {self._path} has only {free_bytes // 2**20} MiB free"

    async def close(self) -> None:
        async with self._lock:
            self._cleanup.close()

    def _build_store_error(self, error: Exception) -> StoreError:
        return StoreError(f"cannot use {self._path or 'the memory store'}: {error}")

    async def _read[T](self, read: Callable[[], T]) -> T:
        # The lock waits for a flush in progress, whose rows are not yet committed.
        async with self._lock:
            try:
                return read()
            except (sqlite3.Error, msgspec.DecodeError) as error:
                raise self._build_store_error(error) from error

    async def _write[T](self, write: Callable[[], T]) -> T:
        await self._lock.acquire()
        flush = None
        try:
            try:
                self._db.execute("BEGIN IMMEDIATE")
                result = write()
            except BaseException:
                self._roll_back()
                raise
            if self._path is None:
                self._db.execute("COMMIT")
            elif self._mean_flush_s < MAX_INLINE_FLUSH_S:
                self._flush()
            else:
                flush = asyncio.get_running_loop().run_in_executor(self._executor, self._flush)
                # The connection is busy until the thread ends, even if this call is cancelled.
                flush.add_done_callback(lambda _: self._lock.release())
                await asyncio.shield(flush)
        except sqlite3.Error as error:
            raise self._build_store_error(error) from error
        finally:
            if flush is None:
                self._lock.release()
        return result

    def _flush(self) -> None:
        start_time_s = time.perf_counter()
        try:
            self._db.execute("COMMIT")
        finally:
            self._roll_back()
        self._mean_flush_s += (time.perf_counter() - start_time_s - self._mean_flush_s) / 4

    def _roll_back(self) -> None:
        if self._db.in_transaction:
            self._db.execute("ROLLBACK")

    def _swap_fence(self, commit: Commit) -> bool:
        values = (commit.fence, self._namespace, commit.shard)
        if not commit.expected and self._db.execute(_INSERT_FENCE, values).rowcount:
            return True
        return self._db.execute(_UPDATE_FENCE, (*values, commit.expected)).rowcount == 1

    def _apply_commits(self, commits: list[Commit]) -> None:
        scoped = [((self._namespace, commit.shard), commit) for commit in commits]
        appends = [
            (*scope, key, stop, packed)
            for scope, commit in scoped
            for key, length, entries in commit.appends
            for stop, packed in pack_log_rows(length, entries)
        ]
        steps: tuple[tuple[str, Sequence[tuple[object, ...]]], ...] = (
            (_TRUNCATE_LOG, [scope + row for scope, c in scoped for row in c.truncations]),
            (_DROP_LOG, [(*scope, key) for scope, commit in scoped for key, _ in commit.drops]),
            (_APPEND_LOG, appends),
            (_REMOVE_FIELD, [scope + row for scope, commit in scoped for row in commit.removes]),
            (_PUT_FIELD, [scope + row for scope, commit in scoped for row in commit.puts]),
            (_UNINDEX, [scope + row for scope, commit in scoped for row in commit.index_removes]),
            (_INDEX, [scope + row for scope, commit in scoped for row in commit.index_adds]),
        )
        for statement, rows in steps:
            if rows:
                self._db.executemany(statement, rows)

    def _read_field(self, shard: int, key: str, name: str) -> bytes | None:
        query = f"SELECT value FROM fields WHERE {_KEY} AND name = ?"
        row = self._db.execute(query, (self._namespace, shard, key, name)).fetchone()
        return row[0] if row else None

    def _read_log(self, shard: int, key: str, start: int, stop: int) -> list[bytes]:
        query = f"SELECT stop, entries FROM logs WHERE {_KEY} AND stop > ? ORDER BY stop"
        cursor = self._db.execute(query, (self._namespace, shard, key, start))
        with contextlib.closing(cursor):
            return unpack_log_rows(cursor, start, stop)

    def _list_keys(self, last: StoredKey) -> list[StoredKey]:
        query = (
            f"SELECT DISTINCT shard, key FROM {SQL_TABLES[last.kind]} "
            "WHERE namespace = ? AND (shard, key) > (?, ?) ORDER BY shard, key LIMIT ?"
        )
        rows = self._db.execute(query, (self._namespace, last.shard, last.key, KEYS_PER_PAGE))
        return [StoredKey(last.kind, *row) for row in rows]

    def _scan_index(self, scan: Scan) -> list[bytes]:
        query = f"SELECT entry FROM indexes WHERE {_KEY}"
        values: list[object] = [self._namespace, scan.shard, scan.key]
        for comparison, bound in (">", scan.above), ("<", scan.below):
            if bound is not None:
                query += f" AND entry {comparison} ?"
                values.append(bound)
        query += f" ORDER BY entry {'DESC' if scan.descending else 'ASC'} LIMIT ?"
        return [entry for (entry,) in self._db.execute(query, (*values, scan.limit))]
