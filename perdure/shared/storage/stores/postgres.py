"""The PostgreSQL store. Each batch is one call of a function in postgres_schema.sql."""

from collections.abc import AsyncIterator, Iterable, Sequence
from hashlib import sha256
from importlib.resources import files
from typing import Any, Self

from perdure.shared.errors import SettingsError
from perdure.shared.storage.durability import DurabilityRisk, reject_fatal_risks
from perdure.shared.storage.stores import postgres_health
from perdure.shared.storage.stores.log_rows import pack_log_rows, unpack_log_rows
from perdure.shared.storage.stores.postgres_pool import PostgresPool
from perdure.shared.storage.stores.sqlite import KEYS_PER_PAGE, SQL_TABLES
from perdure.shared.store import CATALOG_SHARD, Commit, Scan, StoredKey

SCHEMA_VERSION = 2
MIN_MAJOR_VERSION = 14
MAX_NAMESPACE_BYTES = 512  # a longer namespace is stored as its hash, to fit in a B-tree row
# A large batch extends its timeout at these rates.
MIN_ROWS_PER_S = 5_000
MIN_BYTES_PER_S = 2_000_000

# The lock makes processes that start together create or upgrade the schema once. A role without the
# CREATE privilege on the database can use a schema that was created for it.
CREATE_SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('perdure.schema_version'));
DO $create$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'perdure') THEN
        CREATE SCHEMA perdure;
    END IF;
    IF NOT EXISTS ({table_query}) THEN
        EXECUTE $schema$ {schema} $schema$;
        INSERT INTO perdure.schema_version VALUES (0);
    END IF;
    IF (SELECT version FROM perdure.schema_version) < {version} THEN
        EXECUTE $functions$ {functions} $functions$;
        UPDATE perdure.schema_version SET version = {version};
    END IF;
END $create$
"""
VERSION_TABLE_QUERY = (
    "SELECT FROM pg_tables WHERE schemaname = 'perdure' AND tablename = 'schema_version'"
)


class PostgresStore:
    """The first write creates or upgrades the schema. Without one, every read finds nothing."""

    truncates_logs = True

    def __init__(self, pool: PostgresPool, namespace: str) -> None:
        self._pool = pool
        self._namespace = namespace.encode()
        if len(self._namespace) > MAX_NAMESPACE_BYTES:
            self._namespace = sha256(self._namespace).digest()
        self._schema_version = 0  # while there is no schema
        self.description = ""  # the server's address and version, once connected

    @classmethod
    async def connect(
        cls, url: str, namespace: str = "default", setting: str = "PERDURE_STORE_URL"
    ) -> Self:
        """Raises `StoreError`, without retrying, if PostgreSQL is unreachable."""
        store = cls(pool := PostgresPool(url, setting), namespace)
        try:
            [[number]] = await pool.fetch("SELECT current_setting('server_version_num')::integer")
            store.description = f"{pool.name}, version {number // 10_000}.{number % 10_000}"
            if number // 10_000 < MIN_MAJOR_VERSION:
                raise SettingsError(f"{store.description} is older than {MIN_MAJOR_VERSION}")
            await store._check_schema()
        except BaseException:
            pool.close()
            raise
        return store

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        if not commits:
            return []
        fences = sorted((commit.shard, commit.expected, commit.fence) for commit in commits)
        drops = [(c.shard, key.encode(), 0) for c in commits for key, _ in c.drops]
        drops += [(c.shard, key.encode(), length) for c in commits for key, length in c.truncations]
        appends = [
            (c.shard, key.encode(), *row)
            for c in commits
            for key, length, entries in c.appends
            for row in pack_log_rows(length, entries)
        ]
        removes = [
            (c.shard, key.encode(), name.encode()) for c in commits for key, name in c.removes
        ]
        # One INSERT cannot update a row twice, so only the last value of a field is sent.
        values = {(c.shard, key, name): value for c in commits for key, name, value in c.puts}
        puts = [(s, key.encode(), name.encode(), value) for (s, key, name), value in values.items()]
        unindexes = [(c.shard, key.encode(), e) for c in commits for key, e in c.index_removes]
        indexes = [(c.shard, key.encode(), e) for c in commits for key, e in c.index_adds]
        groups: list[tuple[Sequence[tuple[Any, ...]], int]] = [
            *((fences, 3), (drops, 3), (appends, 4), (removes, 3)),
            *((puts, 4), (unindexes, 3), (indexes, 3)),
        ]
        columns = [column for rows, width in groups for column in _transpose_rows(rows, width)]
        row_count = sum(len(rows) for rows, _ in groups) + sum(
            n for c in commits for _, n in c.drops
        )
        size_bytes = sum(len(row[3]) for rows in (appends, puts) for row in rows)
        extra_timeout_s = row_count / MIN_ROWS_PER_S + size_bytes / MIN_BYTES_PER_S
        matched = set(await self._write("apply_commits", columns, extra_timeout_s))
        return [commit.shard in matched for commit in commits]

    async def fences(self, shard_count: int) -> list[bytes]:
        query = "SELECT shard, fence FROM perdure.fences WHERE namespace = $1"
        has_schema = await self._check_schema()
        fences = dict(await self._pool.fetch(query, self._namespace)) if has_schema else {}
        return [fences.get(shard, b"") for shard in range(shard_count)]

    async def tables(self, keys: Sequence[tuple[int, str]]) -> list[dict[str, bytes]]:
        results = await self._read_batch("read_tables", keys)
        return [{name.decode(): value for name, value in rows} for rows in results]

    async def fields(self, keys: Sequence[tuple[int, str, str]]) -> list[bytes | None]:
        requests = [(shard, key, name.encode()) for shard, key, name in keys]
        results = await self._read_batch("read_fields", requests)
        return [rows[0][0] if rows else None for rows in results]

    async def logs(self, ranges: Sequence[tuple[int, str, int, int]]) -> list[list[bytes]]:
        results = await self._read_batch("read_logs", ranges)
        return [
            unpack_log_rows(rows, start, stop)
            for rows, (_, _, start, stop) in zip(results, ranges, strict=True)
        ]

    async def scan(self, scans: Sequence[Scan]) -> list[list[bytes]]:
        results = await self._read_batch("scan_indexes", scans)
        return [[entry for (entry,) in rows] for rows in results]

    async def catalog(self, key: str) -> dict[str, bytes]:
        return (await self.tables([(CATALOG_SHARD, key)]))[0]

    async def swap(self, key: str, name: str, expected: bytes | None, value: bytes | None) -> bool:
        args = CATALOG_SHARD, key.encode(), name.encode(), expected, value
        return bool(await self._write("swap_field", args))

    async def iter_keys(self) -> AsyncIterator[list[StoredKey]]:
        for kind, table in SQL_TABLES.items() if await self._check_schema() else ():
            rows = [(CATALOG_SHARD - 1, b"")]
            while rows := await self._call("list_keys", (table, *rows[-1], KEYS_PER_PAGE)):
                yield [StoredKey(kind, shard, key.decode()) for shard, key in rows]

    async def nearly_full(self) -> str | None:
        return None  # PostgreSQL does not report its free disk space.

    async def find_durability_risks(self) -> list[DurabilityRisk]:
        return await postgres_health.find_durability_risks(self._pool)

    async def require_durable(self, *, accept_data_loss: bool = False) -> None:
        reject_fatal_risks(await self.find_durability_risks(), accept_data_loss)

    async def close(self) -> None:
        self._pool.close()

    async def _check_schema(self) -> int:
        """Returns its version, or 0 if there is none. Raises `SettingsError` if it is too new."""
        if not self._schema_version and await self._pool.fetch(VERSION_TABLE_QUERY):
            [[version]] = await self._pool.fetch("SELECT version FROM perdure.schema_version")
            if version > SCHEMA_VERSION:
                raise SettingsError(
                    f"{self._pool.name} has schema version {version} and this release reads "
                    f"version {SCHEMA_VERSION}; upgrade Perdure"
                )
            self._schema_version = version
        return self._schema_version

    async def _write(
        self, function: str, args: Sequence[object], extra_timeout_s: float = 0
    ) -> Any:
        if await self._check_schema() < SCHEMA_VERSION:
            scripts = {
                name: files(__package__).joinpath(f"postgres_{name}.sql").read_text()
                for name in ("schema", "functions")
            }
            await self._pool.execute_script(
                CREATE_SCHEMA.format(
                    table_query=VERSION_TABLE_QUERY, version=SCHEMA_VERSION, **scripts
                )
            )
            self._schema_version = SCHEMA_VERSION
        [[result]] = await self._call(function, args, extra_timeout_s)
        return result

    async def _read_batch(
        self, function: str, requests: Sequence[tuple[Any, ...]]
    ) -> list[list[Any]]:
        """Each request starts with a shard and a key. Returns the rows of each request."""
        results: list[list[Any]] = [[] for _ in requests]
        if requests and await self._check_schema():
            shards, keys, *columns = zip(*requests, strict=True)
            args = shards, [key.encode() for key in keys], *columns
            for row in await self._call(function, args, len(requests) / MIN_ROWS_PER_S):
                results[row[0] - 1].append(row[1:])
        return results

    async def _call(
        self, function: str, args: Sequence[object], extra_timeout_s: float = 0
    ) -> list[Any]:
        placeholders = ", ".join(f"${number}" for number in range(1, len(args) + 2))
        query = f"SELECT * FROM perdure.{function}({placeholders})"
        return await self._pool.fetch(
            query, self._namespace, *args, extra_timeout_s=extra_timeout_s
        )


def _transpose_rows(rows: Sequence[tuple[Any, ...]], width: int) -> Iterable[tuple[Any, ...]]:
    return zip(*rows, strict=True) if rows else [()] * width
