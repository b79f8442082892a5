import json
import zlib
from pathlib import Path

import msgspec
import pytest

from perdure.shared.protocol import events
from perdure.shared.protocol.events import MarkerRecorded, WorkflowExecutionTerminated, encode_event
from perdure.shared.storage import packed_history
from perdure.shared.storage.packed_history import can_pack, pack_history, read_history_entries
from perdure.shared.store import Commit
from perdure.starter.visibility.export import event_from_json
from tests.simulation.store import MemoryStore

HISTORY_FILES = sorted((Path(__file__).parents[2] / "formats/v1/histories").glob("*.json"))
MARKER = encode_event(MarkerRecorded(1, 5, 0, "name", "é"))
CLOSE = encode_event(WorkflowExecutionTerminated(2, 7))


async def read_ranges(entries, ranges):
    store = MemoryStore()
    await store.commit([Commit(0, b"", b"1", appends=[("key", 0, entries)])])
    return await read_history_entries(store, [(0, "key", *bounds) for bounds in ranges])


@pytest.mark.parametrize("file", HISTORY_FILES, ids=lambda file: file.stem)
async def test_every_range_of_a_packed_history_reads_as_before(file):
    entries = [encode_event(event_from_json(event)) for event in json.loads(file.read_text())]
    ranges = [(start, start + size) for start in range(len(entries) + 2) for size in (1, 3, 999)]
    expected = [entries[start:stop] for start, stop in ranges]
    assert await read_ranges([pack_history(entries)], ranges) == expected
    assert await read_ranges(entries, ranges) == expected


def test_the_packed_form_is_pinned():
    assert msgspec.msgpack.decode(pack_history([MARKER, CLOSE])) == [
        [[6, 20, 43, 44], ["WorkflowExecutionTerminated"]],
        [0, "name", "é"],
        [[1, 5, 1, 2, 3], [2, 2]],
    ]
    assert zlib.crc32(" ".join(packed_history.NAMES).encode()) == 3495920267


def test_only_a_closed_history_of_small_events_is_packed_and_only_once():
    large_marker = encode_event(MarkerRecorded(1, 5, 0, "name", "x" * 5_000))
    assert can_pack([MARKER, CLOSE])
    for entries in [], [MARKER], [large_marker, CLOSE], [pack_history([MARKER, CLOSE])]:
        assert not can_pack(entries)
    assert not can_pack([MARKER] * 1_000 + [CLOSE])


async def test_a_corrupt_packed_history_fails_only_when_it_is_decoded():
    [[entry]] = await read_ranges([b"\x93garbage"], [(3, 4)])
    with pytest.raises(msgspec.DecodeError):
        events.decode_event(entry)
