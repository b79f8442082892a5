"""The hash seed that a namespace keeps in its store, for every process that runs workflow code."""

import asyncio

from perdure.shared.backends import StoreLockedError, StoreMissingError, open_store
from perdure.shared.config.settings import Settings
from perdure.shared.protocol.keys import HASH_SEED_KEY
from perdure.shared.storage.store_reader import read_store_metadata
from perdure.shared.store import Store

FILE_CREATION_TIMEOUT_S = 10.0
FILE_POLL_INTERVAL_S = 0.02


async def load_hash_seed(settings: Settings, initial_seed: str | None) -> str | None:
    """Stores `initial_seed` if the namespace has no seed. With None, it writes nothing."""
    store = await (_open_or_create_store(settings) if initial_seed else open_store(settings))
    try:
        await read_store_metadata(store)  # rejects a newer format before anything is written
        while (seed := (await store.catalog(HASH_SEED_KEY)).get(HASH_SEED_KEY)) is None:
            if initial_seed is None:
                return None
            await store.swap(HASH_SEED_KEY, HASH_SEED_KEY, None, initial_seed.encode())
        return seed.decode()
    finally:
        await store.close()


async def _open_or_create_store(settings: Settings) -> Store:
    """Takes an embedded file's lock only to create the file, and waits if another process does."""
    deadline_s = asyncio.get_running_loop().time() + FILE_CREATION_TIMEOUT_S
    while True:
        try:
            return await open_store(settings)
        except StoreMissingError:
            try:
                return await open_store(settings, create=True)
            except StoreLockedError:
                if asyncio.get_running_loop().time() > deadline_s:
                    raise
        await asyncio.sleep(FILE_POLL_INTERVAL_S)
