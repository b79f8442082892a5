"""The interface that every store implements.

A shard holds logs (append-only lists), tables (maps from field names to values), indexes (sets in
byte order), and a fence that every commit compares and swaps. The catalog holds small tables
outside the shards. A batch costs one round trip per server, and its results are in the same order.
"""

from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

CATALOG_SHARD = -1

type KeyKind = Literal["log", "table", "index"]

# A read may wait for a commit in flight to become durable. A shard's owner need not: it is the only
# writer, and reads nothing that its commit in flight changes.
is_owner_read = ContextVar("is_owner_read", default=False)


class StoreError(Exception):
    """The store was unreachable or returned an error. A write may or may not have been applied."""


@dataclass(slots=True)
class Commit:
    """One shard's changes, applied atomically in the order of these fields, `truncations` first."""

    shard: int
    expected: bytes  # the fence that the shard must have; empty if it was never written
    fence: bytes  # its new fence
    drops: list[tuple[str, int]] = field(default_factory=list)  # logs to delete: key, length
    appends: list[tuple[str, int, list[bytes]]] = field(default_factory=list)  # key, length before
    removes: list[tuple[str, str]] = field(default_factory=list)  # key, field
    puts: list[tuple[str, str, bytes]] = field(default_factory=list)
    index_removes: list[tuple[str, bytes]] = field(default_factory=list)
    index_adds: list[tuple[str, bytes]] = field(default_factory=list)
    # Only for a store with `truncates_logs = True`: a log's key, and a length that it once had.
    truncations: Sequence[tuple[str, int]] = ()


class Scan(NamedTuple):
    """Selects up to `limit` entries of an index. The bounds are exclusive."""

    shard: int
    key: str
    limit: int
    above: bytes | None = None
    below: bytes | None = None
    descending: bool = False


class StoredKey(NamedTuple):
    kind: KeyKind
    shard: int  # CATALOG_SHARD for a table of the catalog
    key: str


class Store(Protocol):
    """Every method raises `StoreError`, within seconds, if the store is unreachable."""

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        """Returns whether each fence matched, so that the commit is durable. Never resends one."""

    async def fences(self, shard_count: int) -> list[bytes]: ...

    async def tables(self, keys: Sequence[tuple[int, str]]) -> list[dict[str, bytes]]: ...

    async def fields(self, keys: Sequence[tuple[int, str, str]]) -> list[bytes | None]: ...

    async def logs(self, ranges: Sequence[tuple[int, str, int, int]]) -> list[list[bytes]]:
        """Returns the entries `[start:stop]` for each (shard, key, start, stop)."""

    async def scan(self, scans: Sequence[Scan]) -> list[list[bytes]]: ...

    async def catalog(self, key: str) -> dict[str, bytes]: ...

    async def swap(self, key: str, name: str, expected: bytes | None, value: bytes | None) -> bool:
        """Compares and swaps one catalog field. None means that the field is absent."""

    def iter_keys(self) -> AsyncIterator[list[StoredKey]]:
        """Yields pages of the namespace's non-empty keys, in any order and possibly repeated.

        A key that is added or removed during the iteration may be omitted.
        """

    async def nearly_full(self) -> str | None:
        """Returns the reason to reject new runs, or None if the store has enough free space."""

    async def close(self) -> None: ...
