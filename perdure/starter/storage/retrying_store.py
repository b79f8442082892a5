"""A store wrapper that retries reads during an outage."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from perdure.shared.backoff import retry_with_backoff
from perdure.shared.errors import Unavailable
from perdure.shared.store import Commit, Scan, Store, StoredKey, StoreError

logger = logging.getLogger("perdure")

INITIAL_RETRY_DELAY_S = 0.05
MAX_RETRY_DELAY_S = 1.0


class RetryingStore:
    """Retries each read for `timeout_s`. Writes are not idempotent, so they are never retried."""

    def __init__(self, store: Store, timeout_s: float) -> None:
        self._store = store
        self._timeout_s = timeout_s
        self._closed = False

    async def fences(self, shard_count: int) -> list[bytes]:
        return await self._read(self._store.fences, shard_count)

    async def tables(self, keys: Sequence[tuple[int, str]]) -> list[dict[str, bytes]]:
        return await self._read(self._store.tables, keys)

    async def fields(self, keys: Sequence[tuple[int, str, str]]) -> list[bytes | None]:
        return await self._read(self._store.fields, keys)

    async def logs(self, ranges: Sequence[tuple[int, str, int, int]]) -> list[list[bytes]]:
        return await self._read(self._store.logs, ranges)

    async def scan(self, scans: Sequence[Scan]) -> list[list[bytes]]:
        return await self._read(self._store.scan, scans)

    async def catalog(self, key: str) -> dict[str, bytes]:
        return await self._read(self._store.catalog, key)

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        return await self._store.commit(commits)

    async def swap(self, key: str, name: str, expected: bytes | None, value: bytes | None) -> bool:
        return await self._store.swap(key, name, expected, value)

    def iter_keys(self) -> AsyncIterator[list[StoredKey]]:
        return self._store.iter_keys()

    async def nearly_full(self) -> str | None:
        return await self._store.nearly_full()

    async def close(self) -> None:
        """Closes only the wrapper. The code that opened the underlying store closes that."""
        self._closed = True

    async def _read[A, T](self, read: Callable[[A], Awaitable[T]], argument: A) -> T:
        def read_if_open() -> Awaitable[T]:
            if self._closed:
                raise Unavailable("the client is closed; use it inside its `with` block")
            return read(argument)

        return await retry_store_call(read_if_open, self._timeout_s)


async def retry_store_call[T](call: Callable[[], Awaitable[T]], timeout_s: float) -> T:
    """`call` must be idempotent. Raises `Unavailable` after `timeout_s`."""
    has_warned = False

    def warn_once(error: StoreError) -> None:
        nonlocal has_warned
        if not has_warned:
            logger.warning("%s; still trying", error)
        has_warned = True

    try:
        return await retry_with_backoff(
            call,
            StoreError,
            initial_delay_s=INITIAL_RETRY_DELAY_S,
            max_delay_s=MAX_RETRY_DELAY_S,
            timeout_s=timeout_s,
            on_retry=warn_once,
        )
    except StoreError as error:
        raise Unavailable(str(error)) from None
