"""JSON records in the store's catalog, updated by compare-and-swap and cached briefly."""

import asyncio
from collections.abc import Callable

import msgspec

from perdure.shared.store import Store
from perdure.swf.model import Json

# SWF's registry is eventually consistent too. A missing or deprecated record is always read again.
CACHE_TTL_S = 1.0


class Catalog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache: dict[str, dict[str, bytes]] = {}
        self._update_count = 0

    async def list_records(self, key: str) -> list[Json]:
        return [msgspec.json.decode(record) for record in (await self._read(key)).values()]

    async def get(self, key: str, name: str, *, use_cache: bool = True) -> Json | None:
        cached = _decode(self._cache.get(key, {}).get(name)) if use_cache else None
        if cached and "deprecationDate" not in cached:
            return cached
        return _decode((await self._read(key)).get(name))

    async def update(self, key: str, name: str, edit: Callable[[Json | None], Json | None]) -> None:
        """Replaces the record with `edit(record)`. In both, None means that there is no record."""
        while True:
            stored = (await self._store.catalog(key)).get(name)
            edited = edit(_decode(stored))
            replacement = None if edited is None else msgspec.json.encode(edited)
            if await self._store.swap(key, name, stored, replacement):
                self._update_count += 1
                self._cache.pop(key, None)
                return

    async def _read(self, key: str) -> dict[str, bytes]:
        update_count = self._update_count
        table = await self._store.catalog(key)
        if update_count == self._update_count:  # otherwise `table` may predate that update
            if key not in self._cache:
                asyncio.get_running_loop().call_later(CACHE_TTL_S, self._cache.pop, key, None)
            self._cache[key] = table
        return table


def _decode(record: bytes | None) -> Json | None:
    return msgspec.json.decode(record) if record else None
