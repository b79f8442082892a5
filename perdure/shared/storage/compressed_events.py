"""Stores a large event as a delta against an earlier one of the same history, in format 2.

A `CompressedEvent` takes the event's position in the log. It names its base and all of the base's
ancestors, so that any event can be read with one more round trip.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from itertools import accumulate, islice
from operator import sub
from typing import NamedTuple

import msgspec
from msgspec import Struct

from perdure.shared.storage.deltas import SharedRange, decode_delta, encode_delta, find_shared_range
from perdure.shared.store import Store

COMPRESSED_EVENTS_FORMAT = 2
COMPRESSIBLE_SIZES = range(4 * 1024, 16 * 1024 * 1024)  # a larger event would stall its batch
MAX_BASE_COUNT = 16  # for each history, so that concurrent steps each find their own base
# These bound the cost of reading one event, which decodes all of its ancestors.
MAX_ANCESTOR_COUNT = 255
MAX_ANCESTOR_BYTES = 128 * 1024 * 1024
# A base is sought at about the same offset. The latest ones are also searched more widely.
NARROW_SHIFT_BYTES = 512
WIDE_SEARCH_BASE_COUNT = 2
SAMPLE_BYTES = 16 * 1024


class EventHeader(Struct, gc=False):
    type: str
    id: int
    time_ms: int


class CompressedEvent(Struct, tag="CompressedEvent", tag_field="type", gc=False):
    """Release 0.1.0 rejects this tag, so it cannot mistake `data` for a payload."""

    id: int
    time_ms: int
    event_type: str  # only for a person who reads the store
    ancestor_gaps: tuple[int, ...]  # from `id` to its base's id, from that to the next base's, ...
    shared_range: SharedRange
    data: str  # in base64, because the Lua of Redis 7.0 cannot decode msgpack's binary type

    def list_ancestor_ids(self) -> list[int]:
        return list(accumulate(self.ancestor_gaps, sub, initial=self.id))[1:]


class Base(NamedTuple):
    entry: bytes  # the encoded event
    ancestor_gaps: tuple[int, ...] = ()


decode_event_header = msgspec.msgpack.Decoder(EventHeader).decode
_decode_compressed = msgspec.msgpack.Decoder(CompressedEvent).decode
_encode = msgspec.msgpack.Encoder().encode
_COMPRESSED_PREFIX = b"\x87" + _encode("type") + _encode("CompressedEvent")
_NO_BASE = Base(b"")
_NO_RANGE = SharedRange()


class HistoryCodec:
    """Compresses or expands the entries of one history. It is fastest in the order of their ids."""

    def __init__(self, store: Store, shard: int, key: str) -> None:
        self._store, self._shard, self._key = store, shard, key
        self._bases: dict[int, Base] = {}  # by event id, least recent first
        self.size_bytes = 0  # of the bases

    def compress_entry(self, entry: bytes) -> bytes:
        """Returns `entry` itself if it is small, or if compression saves under a quarter."""
        if len(entry) not in COMPRESSIBLE_SIZES:
            return entry
        header = decode_event_header(entry)
        base_id, shared = self._select_base(entry)
        base = self._bases.get(base_id, _NO_BASE)
        max_ancestor_count = min(MAX_ANCESTOR_COUNT, MAX_ANCESTOR_BYTES // len(entry))
        if len(base.ancestor_gaps) >= max_ancestor_count:
            self._remove_base(base_id)
            base_id, base, shared = 0, _NO_BASE, _NO_RANGE
        gaps = (header.id - base_id, *base.ancestor_gaps) if base_id else ()
        # A sample spares compressing all of an encrypted payload in vain.
        sample = entry[len(entry) // 2 : len(entry) // 2 + SAMPLE_BYTES]
        is_promising = base_id or len(entry) < 4 * SAMPLE_BYTES or _compress(sample)
        if not (is_promising and (data := _compress(entry, base.entry, shared))):
            self._add_base(header.id, Base(entry))
            return entry
        self._add_base(header.id, Base(entry, gaps), shared)
        fields = header.id, header.time_ms, header.type, gaps, shared, data
        return _encode(CompressedEvent(*fields))

    async def expand_entry(self, entry: bytes) -> bytes:
        """Returns the encoded event for any stored `entry`.

        Raises `MissingAncestorError` if the history was deleted, and `ValueError` if it is corrupt.
        """
        if is_compressed(entry):
            missing_ids = []
            for event_id in _decode_compressed(entry).list_ancestor_ids():
                if event_id in self._bases:
                    break
                missing_ids.append(event_id)
            ranges = [(self._shard, self._key, id_ - 1, id_) for id_ in reversed(missing_ids)]
            for log in await self._store.logs(ranges) if ranges else ():
                if not log:
                    raise MissingAncestorError(f"{self._key} lacks a base of a compressed event")
                self._expand_with_base(log[0])
        return self._expand_with_base(entry)

    async def restore_bases(self, stored_entries: Iterable[bytes]) -> None:
        """Prepares to compress the events that follow `stored_entries`, a suffix of the history."""
        candidates: dict[int, bytes] = {}
        for entry in filter(is_large_event, stored_entries):
            if is_compressed(entry):
                for event_id in _decode_compressed(entry).list_ancestor_ids()[:1]:
                    candidates.pop(event_id, None)
            candidates[decode_event_header(entry).id] = entry
        for entry in list(candidates.values())[-MAX_BASE_COUNT:]:
            await self.expand_entry(entry)

    def _select_base(self, entry: bytes) -> tuple[int, SharedRange]:
        """Prefers a base that shares most of `entry`, and then the latest that shares any."""
        selected = 0, _NO_RANGE
        candidates = [
            (event_id, base.entry)
            for event_id, base in reversed(self._bases.items())
            if len(base.entry) <= 4 * len(entry)
        ]
        for max_shift, count in (
            (NARROW_SHIFT_BYTES, MAX_BASE_COUNT),
            (len(entry) // 4, WIDE_SEARCH_BASE_COUNT),
        ):
            for event_id, base_entry in islice(candidates, count):
                shared = find_shared_range(base_entry, entry, max_shift)
                if 2 * shared.length >= len(entry):
                    return event_id, shared
                if shared.length and not selected[0]:
                    selected = event_id, shared
                elif 2 * shared.length >= len(base_entry):
                    selected = max(selected, (event_id, shared), key=lambda pair: pair[1])
        return selected

    def _expand_with_base(self, entry: bytes) -> bytes:
        if not is_compressed(entry):
            if len(entry) in COMPRESSIBLE_SIZES:
                self._add_base(decode_event_header(entry).id, Base(entry))
            return entry
        event = _decode_compressed(entry)
        gaps, shared = event.ancestor_gaps, event.shared_range
        if (base := self._bases.get(event.id - gaps[0]) if gaps else _NO_BASE) is None:
            raise ValueError(f"the base of event {event.id} in {self._key} is not a large event")
        expanded = decode_delta(base.entry, a2b_base64(event.data), shared)
        self._add_base(event.id, Base(expanded, gaps), shared)
        return expanded

    def _add_base(self, event_id: int, base: Base, shared: SharedRange | None = None) -> None:
        """Replaces the event's own base, if `shared` is most of that one."""
        if shared and base.ancestor_gaps:
            replaced_id = event_id - base.ancestor_gaps[0]
            if 2 * shared.length >= len(self._bases[replaced_id].entry):
                self._remove_base(replaced_id)
        self._remove_base(event_id)
        self._bases[event_id] = base
        self.size_bytes += len(base.entry)
        if len(self._bases) > MAX_BASE_COUNT:
            self._remove_base(next(iter(self._bases)))

    def _remove_base(self, event_id: int) -> None:
        self.size_bytes -= len(self._bases.pop(event_id, _NO_BASE).entry)


def _compress(data: bytes, base: bytes = b"", shared: SharedRange = _NO_RANGE) -> str | None:
    """Returns the delta in base64, or None if that saves under a quarter."""
    text = b2a_base64(encode_delta(base, data, shared), newline=False)
    return text.decode() if 4 * len(text) <= 3 * len(data) else None


class MissingAncestorError(LookupError):
    """The history was deleted between two reads."""


def is_compressed(entry: bytes) -> bool:
    return entry.startswith(_COMPRESSED_PREFIX)


def is_large_event(entry: bytes) -> bool:
    """Whether a stored `entry` is compressed, or can be the base of one that is."""
    return entry.startswith(_COMPRESSED_PREFIX) or len(entry) in COMPRESSIBLE_SIZES
