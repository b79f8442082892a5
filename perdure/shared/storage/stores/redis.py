"""The Redis store. Logs are lists, tables are hashes and indexes are sorted sets."""

import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self
from urllib.parse import quote

from redis.crc import key_slot
from redis.exceptions import ResponseError

from perdure.shared.storage.stores import redis_health, redis_memory
from perdure.shared.storage.stores.redis_node import Command, parse_map
from perdure.shared.storage.stores.redis_replicas import MissingReplicaError
from perdure.shared.storage.stores.redis_scripts import build_swap_command, pack_for_lua
from perdure.shared.storage.stores.redis_topology import CATALOG, RedisTopology, RoutedCommand
from perdure.shared.storage.stores.redis_url import parse_redis_url
from perdure.shared.store import CATALOG_SHARD, Commit, KeyKind, Scan, StoredKey, StoreError

FENCE_KEY = "#fence"
# Declaring a key that never exists makes a Cluster reject the whole commit while its slot is being
# migrated. Otherwise the script would fail partway, at the first key that has left this node.
ABSENT_KEY = "#absent"
VALUES_PER_COMMAND = 1_000  # approximate; Lua's `unpack` is limited by its stack size
LARGE_ENTRY_BYTES = 8_192
KEYS_PER_SCAN = 1_000
KEY_KINDS: dict[bytes, KeyKind] = {b"list": "log", b"hash": "table", b"zset": "index"}

# Where the commit script inserts a large entry: (command, argument, ARGV) as 1-based indexes.
type ArgumentReference = tuple[int, int, int]

# Each call sends the script's source, so that a restarted or promoted server needs no retry.
# `allow-oom` lets open runs finish on a full server; `nearly_full` rejects new runs before that.
# For shard i, KEYS[i] is its fence and ARGV[1] has (expected fence, commands, argument references).
# A command names its key by an index into KEYS, as hosted services reject an undeclared key.
COMMIT_SCRIPT = b"""#!lua flags=allow-oom
local shards, matched = cmsgpack.unpack(ARGV[1]), {}
for i, shard in ipairs(shards) do
  matched[i] = (redis.call('GET', KEYS[i]) or '') == shard[1] and 1 or 0
end
for i, shard in ipairs(shards) do
  if matched[i] == 1 then
    for _, ref in ipairs(shard[3]) do shard[2][ref[1]][ref[2]] = ARGV[ref[3]] end
    for _, command in ipairs(shard[2]) do
      command[2] = KEYS[command[2]]
      redis.call(unpack(command))
    end
  end
end
return matched"""


def build_key_prefix(namespace: str, shard: int | str) -> str:
    """Percent-encodes `namespace`, whose colons could cause collisions and braces a hash tag."""
    return f"perdure:{quote(namespace, safe='')}:{{{shard}}}:"


@functools.cache
def _compute_slot(shard: int | str) -> int:
    return key_slot(str(shard).encode())


def _build_range(start: int, stop: int) -> tuple[int, int]:
    """A range includes its end, and -1 means the last entry, so `stop == 0` is a special case."""
    return (start, stop - 1) if stop else (1, 0)


class RedisStore:
    packs_histories = truncates_logs = True

    def __init__(self, url: str, namespace: str = "default") -> None:
        self._topology = RedisTopology(parse_redis_url(url))
        self._get_prefix = functools.cache(functools.partial(build_key_prefix, namespace))

    @classmethod
    async def connect(cls, url: str, namespace: str = "default") -> Self:
        """Raises `StoreError`, without retrying, if Redis is unreachable."""
        store = cls(url, namespace)
        try:
            with contextlib.suppress(MissingReplicaError):  # each call reports it until it is back
                await store.catalog(ABSENT_KEY)
        except BaseException:
            await store.close()
            raise
        return store

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        if not commits:
            return []
        await self._topology.get_masters()  # detects a Cluster, where a script gets only one slot
        groups = [[commit] for commit in commits] if self._topology.is_cluster else [commits]
        calls = [self._build_commit_call(group) for group in groups]
        replies = await self._topology.execute(calls, write=True)
        return [matched == 1 for reply in replies for matched in reply]

    async def fences(self, shard_count: int) -> list[bytes]:
        reads = [self._build_read(shard, "GET", FENCE_KEY) for shard in range(shard_count)]
        return [fence or b"" for fence in await self._topology.execute(reads)]

    async def tables(self, keys: Sequence[tuple[int, str]]) -> list[dict[str, bytes]]:
        reads = [self._build_read(shard, "HGETALL", key) for shard, key in keys]
        return [parse_map(table) for table in await self._topology.execute(reads)]

    async def fields(self, keys: Sequence[tuple[int, str, str]]) -> list[bytes | None]:
        reads = [self._build_read(shard, "HGET", key, name) for shard, key, name in keys]
        return await self._topology.execute(reads)

    async def logs(self, ranges: Sequence[tuple[int, str, int, int]]) -> list[list[bytes]]:
        reads = [
            self._build_read(shard, "LRANGE", key, *_build_range(start, stop))
            for shard, key, start, stop in ranges
        ]
        return await self._topology.execute(reads)

    async def scan(self, scans: Sequence[Scan]) -> list[list[bytes]]:
        reads = []
        for scan in scans:
            low = b"-" if scan.above is None else b"(" + scan.above
            high = b"+" if scan.below is None else b"(" + scan.below
            bounds = (high, low, "BYLEX", "REV") if scan.descending else (low, high, "BYLEX")
            options = (*bounds, "LIMIT", 0, scan.limit)
            reads.append(self._build_read(scan.shard, "ZRANGE", scan.key, *options))
        return await self._topology.execute(reads)

    async def catalog(self, key: str) -> dict[str, bytes]:
        [table] = await self._topology.execute([self._build_read(CATALOG, "HGETALL", key)])
        return parse_map(table)

    async def swap(self, key: str, name: str, expected: bytes | None, value: bytes | None) -> bool:
        call = build_swap_command(self._get_prefix(CATALOG) + key, name, expected, value)
        [swapped] = await self._topology.execute([(_compute_slot(CATALOG), call)], write=True)
        return bool(swapped)

    async def iter_keys(self) -> AsyncIterator[list[StoredKey]]:
        prefix = self._get_prefix("").removesuffix("}:")
        for node in await self._topology.get_masters():
            cursor = None
            while cursor != b"0":
                command = ("SCAN", cursor or 0, "MATCH", f"{prefix}*", "COUNT", KEYS_PER_SCAN)
                [reply] = await node.execute([command])
                if isinstance(reply, ResponseError):
                    raise StoreError(f"{node.name} rejected SCAN: {reply}")
                cursor, names = reply
                yield await self._describe_keys([name.decode()[len(prefix) :] for name in names])

    async def nearly_full(self) -> str | None:
        return await redis_health.check_memory_usage(self._topology)

    async def sample_memory(self) -> None:
        await redis_memory.record_samples(self, self._topology)

    async def require_durable(self, *, accept_data_loss: bool = False) -> None:
        await redis_health.require_durable(self._topology, accept_data_loss)

    async def close(self) -> None:
        await self._topology.close()

    async def _describe_keys(self, names: list[str]) -> list[StoredKey]:
        """Each name is "<hash tag>}:<key>". Omits this store's own keys, which start with "#"."""
        keys = [name.split("}:", 1) for name in names]
        types = await self._topology.execute([self._build_read(t, "TYPE", key) for t, key in keys])
        return [
            StoredKey(KEY_KINDS[redis_type], CATALOG_SHARD if tag == CATALOG else int(tag), key)
            for (tag, key), redis_type in zip(keys, types, strict=True)
            if redis_type in KEY_KINDS and not key.startswith("#")
        ]

    def _build_read(self, shard: int | str, name: str, key: str, *args: Any) -> RoutedCommand:
        return _compute_slot(shard), (name, self._get_prefix(shard) + key, *args)

    def _build_commit_call(self, commits: Sequence[Commit]) -> RoutedCommand:
        keys = [self._get_prefix(commit.shard) + FENCE_KEY for commit in commits]
        keys.append(self._get_prefix(commits[0].shard) + ABSENT_KEY)
        large_entries: list[bytes] = []
        shards = [
            _build_shard_argument(
                self._get_prefix(commit.shard), commit, index, keys, large_entries
            )
            for index, commit in enumerate(commits, 1)
        ]
        # One msgpack argument, because encoding thousands would be most of the client's CPU time.
        args: Command = (len(keys), *keys, pack_for_lua(shards), *large_entries)
        return _compute_slot(commits[0].shard), ("EVAL", COMMIT_SCRIPT, *args)


def _build_shard_argument(
    prefix: str, commit: Commit, fence_index: int, keys: list[str], large_entries: list[bytes]
) -> object:
    """Appends each command's key to `keys`.

    Moves large entries to `large_entries`: if packed, Lua would copy and hash them again.
    """
    references: list[ArgumentReference] = []
    commands: list[list[Any]] = [["SET", fence_index, commit.fence]]

    def add_grouped_by_key(command_name: str, rows: Sequence[tuple[Any, ...]]) -> None:
        last_commands: dict[str, list[Any]] = {}
        for key, *values in rows:
            command = last_commands.get(key)
            if command is None or len(command) > VALUES_PER_COMMAND:
                keys.append(prefix + key)
                command = last_commands[key] = [command_name, len(keys)]
                commands.append(command)
            command += values

    for key, length in commit.truncations:
        keys.append(prefix + key)
        commands.append(["LTRIM", len(keys), *_build_range(0, length)])
    for key, _ in commit.drops:
        keys.append(prefix + key)
        commands.append(["UNLINK", len(keys)])
    for key, _, entries in commit.appends:
        keys.append(prefix + key)
        for start in range(0, len(entries), VALUES_PER_COMMAND):
            chunk = entries[start : start + VALUES_PER_COMMAND]
            commands.append(["RPUSH", len(keys), *chunk])
            if max(map(len, chunk)) >= LARGE_ENTRY_BYTES:
                for index, entry in enumerate(chunk, 2):
                    if len(entry) >= LARGE_ENTRY_BYTES:
                        large_entries.append(entry)
                        commands[-1][index] = b""
                        references.append((len(commands), index + 1, len(large_entries) + 1))
    add_grouped_by_key("HDEL", commit.removes)
    add_grouped_by_key("HSET", commit.puts)
    add_grouped_by_key("ZREM", commit.index_removes)
    add_grouped_by_key("ZADD", [(key, "0", entry) for key, entry in commit.index_adds])
    return commit.expected, commands, references
