import asyncio
from unittest.mock import AsyncMock

import pytest

from perdure import Unavailable
from perdure.shared.store import StoreError
from perdure.starter.storage import retrying_store
from perdure.starter.storage.retrying_store import RetryingStore
from tests.support.polling import wait_until


@pytest.fixture
def failing_store(monkeypatch):
    monkeypatch.setattr(retrying_store, "INITIAL_RETRY_DELAY_S", 0.001)
    store = AsyncMock()
    store.scan.side_effect = store.commit.side_effect = StoreError("connection refused")
    return store


async def test_a_read_is_retried_with_one_warning(failing_store, caplog):
    failing_store.scan.side_effect = [*[StoreError("connection refused")] * 3, [[b"entry"]]]
    assert await RetryingStore(failing_store, 60).scan([]) == [[b"entry"]]
    assert caplog.messages == ["connection refused; still trying"]


async def test_a_read_raises_unavailable_after_the_timeout(failing_store):
    with pytest.raises(Unavailable, match="connection refused"):
        await RetryingStore(failing_store, 0.01).scan([])


async def test_close_ends_a_read_that_is_being_retried(failing_store):
    store = RetryingStore(failing_store, 60)
    read = asyncio.create_task(store.scan([]))
    await wait_until(lambda: failing_store.scan.await_count)
    await store.close()
    with pytest.raises(Unavailable, match="closed"):
        await read
    failing_store.close.assert_not_called()


async def test_a_write_is_not_retried(failing_store):
    with pytest.raises(StoreError):
        await RetryingStore(failing_store, 60).commit([])
    failing_store.commit.assert_awaited_once()
