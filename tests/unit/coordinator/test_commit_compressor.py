"""Large events are stored as deltas, and every way of reading them returns what was written."""

import random
from base64 import b64encode

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.coordinator.state.commit_compressor import CommitCompressor
from perdure.shared.protocol import events, keys
from perdure.shared.storage import compressed_events, deltas, store_reader
from perdure.shared.storage.compressed_events import HistoryCodec, is_compressed
from perdure.shared.storage.store_reader import StoreMetadata, StoreReader, upgrade_store_format
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.store import Commit

KEY = keys.build_history_key("w", "r")


class History:
    """Writes one history through a `CommitCompressor`, with one commit for each event."""

    def __init__(self, store):
        self.store, self.reader = store, StoreReader(store)
        self.compressor = CommitCompressor(self.reader)
        self.events, self.fence = [], b""

    async def set_format(self, version):
        layout = msgspec.json.encode(StoreMetadata(version, 1))
        previous = (await self.store.catalog(keys.LAYOUT_KEY)).get(keys.LAYOUT_KEY)
        await self.store.swap(keys.LAYOUT_KEY, keys.LAYOUT_KEY, previous, layout)

    async def build_commit(self, event):
        append = KEY, len(self.events), [events.encode_event(event)]
        commit = Commit(0, self.fence, random.randbytes(8), appends=[append])
        await self.compressor.compress_commits([commit])
        return commit

    async def append_event(self, event):
        commit = await self.build_commit(event)
        assert await self.store.commit([commit]) == [True]
        self.fence = commit.fence
        self.events.append(event)

    async def append_payloads(self, payloads):
        for payload in payloads:
            await self.append_event(build_event(len(self.events) + 1, payload))

    async def read_entries(self):
        return (await self.store.logs([(0, KEY, 0, len(self.events))]))[0]

    async def count_stored_bytes(self):
        return sum(map(len, await self.read_entries()))

    async def check_events(self, first_id=1):
        stored = await self.reader.get_events("w", "r", first_id, len(self.events))
        assert stored == self.events[first_id - 1 :]


def build_event(event_id, payload):
    return events.ActivityTaskCompleted(event_id, 1_000 + event_id, 1, 2, payload)


def generate_text(seed, length):
    """Base64 of random bytes: compression alone cannot shrink it."""
    return b64encode(random.Random(seed).randbytes(length)).decode()[:length]


def iter_conversation(seed, turn_count, window=None):
    messages = []
    for turn in range(turn_count):
        messages.append(generate_text(f"{seed}-{turn}", 2_200))
        yield f'["{'","'.join(messages[-(window or 0) :])}"]'


@pytest.fixture
async def history():
    history = History(store := SqliteStore(":memory:"))
    await history.set_format(2)
    yield history
    await store.close()


@given(st.lists(st.tuples(st.binary(max_size=200), st.integers(1, 40), st.integers(0, 2))))
def test_a_delta_decodes_to_its_data(parts):
    base = b"".join(part * count for part, count, side in parts if side != 1)
    data = b"".join(part * count for part, count, side in parts if side != 2)
    shared = deltas.find_shared_range(base, data, 512)
    assert deltas.decode_delta(base, deltas.encode_delta(base, data, shared), shared) == data


@pytest.mark.parametrize("window", [None, 20])
async def test_a_conversation_is_stored_once(history, window):
    await history.append_payloads(iter_conversation(0, 200, window))
    assert await history.count_stored_bytes() < 1.3 * 200 * 2_200
    for first_id in 1, 2, 100, 200:
        await history.check_events(first_id)


async def test_concurrent_conversations_each_find_their_base(history):
    for payloads in zip(*(iter_conversation(seed, 30) for seed in range(16)), strict=True):
        await history.append_payloads(payloads)
    assert await history.count_stored_bytes() < 1.3 * 16 * 30 * 2_200
    await history.check_events()
    await history.check_events(133)


async def test_long_replies_between_turns_do_not_displace_the_conversation(history):
    conversation = ""
    for turn in range(60):
        conversation += (reply := generate_text(turn, 5_000))
        await history.append_payloads([reply, conversation])
    assert await history.count_stored_bytes() < 2.3 * len(conversation)
    await history.check_events()


@pytest.mark.parametrize("size", [40_000, 1_000_000])
async def test_scattered_changes_are_stored_alone(history, size):
    text = generate_text(0, size)
    for step in range(6):
        chunks = [text[start : start + 5_000] for start in range(0, len(text), 5_000)]
        await history.append_payloads([text := f"é{step}".join(chunks)])
    assert await history.count_stored_bytes() < 1.2 * size
    await history.check_events()


async def test_small_and_incompressible_events_are_stored_unchanged(history):
    await history.append_payloads(["x" * 4_000, generate_text(0, 9_000), generate_text(1, 9_000)])
    assert await history.read_entries() == list(map(events.encode_event, history.events))


async def test_a_new_coordinator_continues_from_the_stored_bases(history):
    for payload in iter_conversation(0, 40):
        history.compressor = CommitCompressor(history.reader)
        await history.append_payloads([payload, "small"])
    assert await history.count_stored_bytes() < 1.3 * 40 * 2_200
    await history.check_events()


async def test_an_event_that_was_not_committed_is_never_a_base(history):
    lost, other = generate_text(0, 9_000), generate_text(1, 9_000)
    await history.build_commit(build_event(1, lost))
    compressor, history.compressor = history.compressor, CommitCompressor(history.reader)
    await history.append_payloads([other])
    history.compressor = compressor
    await history.append_payloads([lost])
    await history.check_events()


async def test_reading_one_event_takes_two_bounded_reads(history, monkeypatch):
    await history.append_payloads([generate_text(0, 5_000)] * 600)
    range_counts, read_logs = [], history.store.logs

    async def count_ranges(ranges):
        range_counts.append(len(ranges))
        return await read_logs(ranges)

    monkeypatch.setattr(history.store, "logs", count_ranges)
    assert await history.reader.get_events("w", "r", 512, 512) == [history.events[511]]
    assert range_counts == [1, compressed_events.MAX_ANCESTOR_COUNT]
    range_counts.clear()
    await history.check_events()
    assert set(range_counts) == {1}


async def test_pages_are_bounded_by_their_expanded_size(history):
    await history.append_payloads(["x" * 1_100_000] * 20)
    pages = history.reader.iter_history_pages("w", "r", 1, 20)
    assert [len(page) async for page in pages] == [8, 8, 4]


async def test_a_history_that_is_deleted_during_a_read_ends_early(history, monkeypatch):
    await history.append_payloads(iter_conversation(0, 5))
    logs = iter([[(await history.read_entries())[4:]], [[], [], []]])

    async def read_logs(ranges):
        return next(logs)

    monkeypatch.setattr(history.store, "logs", read_logs)
    assert await history.reader.get_events("w", "r", 5, 5) == []


async def test_a_corrupt_delta_is_an_error(history):
    await history.append_payloads(["x" * 9_000])
    [entry] = await history.read_entries()
    with pytest.raises(ValueError, match="cannot decompress"):
        await HistoryCodec(history.store, 0, KEY).expand_entry(entry.replace(b"KLUv", b"AAAA"))


async def test_cached_bases_are_bounded_and_released_when_the_run_closes(history):
    history.compressor = CommitCompressor(history.reader, max_cached_bytes=20_000)
    await history.append_payloads(generate_text(seed, 9_000) for seed in range(3))
    assert history.compressor.cached_bytes == 0
    history.compressor = CommitCompressor(history.reader)
    await history.append_payloads([generate_text(0, 9_000)])
    assert history.compressor.cached_bytes > 9_000
    await history.append_event(events.WorkflowExecutionTerminated(5, 2_000))
    assert history.compressor.cached_bytes == 0


async def test_format_1_is_written_until_the_migration(history, monkeypatch):
    monkeypatch.setattr(store_reader, "FORMAT_CHECK_INTERVAL_S", 0)
    await history.set_format(1)
    text = generate_text(0, 9_000)
    await history.append_payloads([text, text])
    assert await upgrade_store_format(history.store) == 1
    await history.append_payloads([text])
    assert list(map(is_compressed, await history.read_entries())) == [False, False, True]
    await history.check_events(3)
