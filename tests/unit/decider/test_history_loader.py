import asyncio

import pytest

from perdure.decider.replay import history_loader
from perdure.shared.errors import Unavailable
from perdure.shared.protocol import keys
from perdure.shared.protocol.events import DecisionTaskScheduled, encode_event
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import StoreError
from tests.simulation.store import MemoryStore


async def test_a_storage_outage_is_retried_and_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(history_loader, "INITIAL_RETRY_DELAY_S", 0)
    errors = [StoreError("first"), Unavailable("second"), StoreError("third")]

    async def read_value(value):
        if errors:
            raise errors.pop(0)
        return value

    assert await history_loader.retry_storage(read_value, 7) == 7
    assert caplog.messages == ["a decider is waiting for storage: first"]


class CountingStore(MemoryStore):
    """Has one event in each of the histories "0" to "2". The history "corrupt" is unreadable."""

    read_count = 0

    async def logs(self, ranges):
        self.read_count += 1
        ids = {keys.build_history_key(id, "run"): id for id in ("0", "1", "2", "corrupt")}
        if "corrupt" in (read_ids := [ids[key] for _, key, _, _ in ranges]):
            raise StoreError("corrupt")
        return [[encode_event(DecisionTaskScheduled(1, int(id)))] for id in read_ids]


async def read_concurrently(store, workflow_ids):
    reader = StoreReader(store)
    reads = [reader.get_events(id, "run", 1, 1) for id in workflow_ids]
    return await asyncio.gather(*reads, return_exceptions=True)


async def test_concurrent_history_reads_share_a_round_trip():
    histories = await read_concurrently(store := CountingStore(), "012")
    assert [event.time_ms for [event] in histories] == [0, 1, 2]
    assert store.read_count == 1


@pytest.mark.parametrize("corrupt_index", [0, 1])
async def test_an_unreadable_history_fails_no_other_read(corrupt_index):
    workflow_ids = ["1", "2"]
    workflow_ids.insert(corrupt_index, "corrupt")
    histories = await read_concurrently(CountingStore(), workflow_ids)
    assert type(histories.pop(corrupt_index)) is StoreError
    assert [event.time_ms for [event] in histories] == [1, 2]
