import contextlib

import pytest

from perdure.shared.storage.stores.redis import RedisStore


@pytest.fixture
async def connect(namespace):
    async with contextlib.AsyncExitStack() as cleanup:

        async def connect(url):
            store = await RedisStore.connect(url, namespace)
            cleanup.push_async_callback(store.close)
            return store

        yield connect
