"""Compresses the large events of each commit, so that a history stores a payload once."""

import logging
from collections import OrderedDict
from collections.abc import Sequence

from perdure.coordinator.state.stream_packing import pack_streams
from perdure.shared.protocol import keys
from perdure.shared.protocol.outcomes import CLOSING_EVENT_TYPES
from perdure.shared.storage.compressed_events import (
    COMPRESSED_EVENTS_FORMAT,
    COMPRESSIBLE_SIZES,
    HistoryCodec,
    MissingAncestorError,
    decode_event_header,
)
from perdure.shared.storage.packed_history import is_packed
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import Commit

logger = logging.getLogger("perdure")

MAX_CACHED_BYTES = 128 * 1024 * 1024
RESTORED_EVENT_COUNT = 64  # the suffix of a history in which bases are sought after a cache miss

_CLOSING_TAGS = {cls.__struct_config__.tag for cls in CLOSING_EVENT_TYPES}
_HISTORY_PREFIX = keys.build_history_key("", "").partition(":")[0] + ":"


class CommitCompressor:
    """Caches the bases of recent histories. They are valid while this process writes every commit.

    Each commit must therefore pass through `compress_commits`, in order.
    """

    def __init__(self, reader: StoreReader, max_cached_bytes: int = MAX_CACHED_BYTES) -> None:
        self._reader = reader
        self._max_cached_bytes = max_cached_bytes
        # By shard and history key, least recently used first.
        self._codecs: OrderedDict[tuple[int, str], HistoryCodec] = OrderedDict()
        self._fences: dict[int, bytes] = {}  # of each shard's latest commit
        self.cached_bytes = 0

    async def compress_commits(self, commits: Sequence[Commit]) -> None:
        """Replaces items of each commit's `appends`. It does not modify their lists of entries."""
        await pack_streams(self._reader.store, commits)
        codecs = self._codecs
        for commit in commits:
            shard = commit.shard
            if codecs:
                self._remove_stale_codecs(commit)
            self._fences[shard] = commit.fence
            for index, (key, length, entries) in enumerate(commit.appends):
                has_large_entry = max(map(len, entries)) >= COMPRESSIBLE_SIZES.start
                if has_large_entry and await self._can_compress(key, entries):
                    compressed = await self._compress_entries(shard, key, length, entries)
                    commit.appends[index] = key, length, compressed
                is_cached = codecs and (shard, key) in codecs
                if is_cached and decode_event_header(entries[-1]).type in _CLOSING_TAGS:
                    self._remove_codec((shard, key))

    async def _can_compress(self, key: str, entries: list[bytes]) -> bool:
        has_events = key.startswith(_HISTORY_PREFIX) and not is_packed(entries[0])
        return has_events and await self._reader.has_format(COMPRESSED_EVENTS_FORMAT)

    def _remove_stale_codecs(self, commit: Commit) -> None:
        """If the fence differs, a commit was lost or another owner wrote, so ids may be reused."""
        if self._fences.get(commit.shard) != commit.expected:
            for cache_key in [key for key in self._codecs if key[0] == commit.shard]:
                self._remove_codec(cache_key)
        for key, _ in (*commit.truncations, *commit.drops):
            self._remove_codec((commit.shard, key))

    async def _compress_entries(
        self, shard: int, key: str, length: int, entries: list[bytes]
    ) -> list[bytes]:
        codec = self._remove_codec((shard, key)) or await self._restore_codec(shard, key, length)
        compressed = list(map(codec.compress_entry, entries))
        self._codecs[shard, key] = codec
        self.cached_bytes += codec.size_bytes
        while self.cached_bytes > self._max_cached_bytes:
            self._remove_codec(next(iter(self._codecs)))
        return compressed

    async def _restore_codec(self, shard: int, key: str, length: int) -> HistoryCodec:
        store = self._reader.store
        codec = HistoryCodec(store, shard, key)
        if length:
            start = max(length - RESTORED_EVENT_COUNT, 0)
            [stored_entries] = await store.logs([(shard, key, start, length)])
            try:
                await codec.restore_bases(stored_entries)
            except MissingAncestorError, ValueError:
                logger.exception("cannot read the earlier events of %r", key)
        return codec

    def _remove_codec(self, cache_key: tuple[int, str]) -> HistoryCodec | None:
        if codec := self._codecs.pop(cache_key, None):
            self.cached_bytes -= codec.size_bytes
        return codec
