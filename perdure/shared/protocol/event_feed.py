"""The event feed of a shard, which exists only while a client watches the namespace.

It has a numbered entry for each append to a history, written in the same commit. So a watcher can
detect a lost `EventsCommitted`, and read its events from the store. The entries are in logs of
`SEGMENT_LENGTH`, and the oldest logs are dropped.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from perdure.shared.protocol import keys
from perdure.shared.store import Store

SEGMENT_LENGTH = 4_096
MIN_RETAINED_ENTRIES = 16_384
LIFETIME_TICKS = 60  # after the last `Subscribe`


class FeedEntry(Struct, tag="FeedEntry", array_like=True, gc=False):
    workflow_id: str
    run_id: str
    first_event_id: int
    last_event_id: int


class FeedRange(Struct, tag="FeedRange", array_like=True, gc=False):
    """The indexes of the stored entries. `start` is a multiple of `SEGMENT_LENGTH`."""

    start: int
    stop: int


def iter_segments(start: int, stop: int) -> Iterator[tuple[str, int, int]]:
    """Yields the key, start offset and stop offset in each log of the entries `[start:stop]`."""
    while start < stop:
        number, offset = divmod(start, SEGMENT_LENGTH)
        count = min(stop - start, SEGMENT_LENGTH - offset)
        yield keys.build_feed_segment_key(number), offset, offset + count
        start += count


async def read_feed_ranges(store: Store, shards: Sequence[int]) -> list[FeedRange | None]:
    values = await store.fields([(shard, keys.FEED_KEY, keys.HEADER_FIELD) for shard in shards])
    return [msgspec.msgpack.decode(value, type=FeedRange) if value else None for value in values]


async def read_feed_entries(store: Store, shard: int, start: int, stop: int) -> list[FeedEntry]:
    """Omits the entries that are no longer stored."""
    pages = await store.logs([(shard, *segment) for segment in iter_segments(start, stop)])
    return [msgspec.msgpack.decode(entry, type=FeedEntry) for page in pages for entry in page]
