"""Routes commands to the master of each hash slot: on one server, via Sentinel or in a Cluster."""

import asyncio
import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from redis.crc import key_slot
from redis.exceptions import MovedError, ReadOnlyError, ResponseError

from perdure.shared.config.urls import Address
from perdure.shared.errors import SettingsError
from perdure.shared.storage.stores import redis_node
from perdure.shared.storage.stores.redis_master import NotMasterError, RedisMaster, SettingsCheck
from perdure.shared.storage.stores.redis_node import (
    Command,
    CommandNotSentError,
    RedisNode,
    build_store_error,
)
from perdure.shared.storage.stores.redis_replicas import MissingReplicaError
from perdure.shared.storage.stores.redis_url import SETTING, RedisUrl
from perdure.shared.store import StoreError

CATALOG = "catalog"  # the catalog's hash tag; a shard's hash tag is its index
MIN_MAJOR_VERSION = 7
DISCOVERY_TIMEOUT_S = 2.0  # applies when there is another seed to fall back on

type RoutedCommand = tuple[int, Command]  # a hash slot, and a command for its master


class RedisTopology:
    def __init__(self, url: RedisUrl) -> None:
        self.is_cluster = False
        self.url = url
        self.check_settings: SettingsCheck | None = None  # applied to each master that is written
        self._seeds = list(url.seeds)  # the nodes or Sentinels to query for the masters
        self._data_nodes: dict[Address, RedisMaster] = {}
        self._sentinels = {
            seed: RedisNode(seed, url, url.sentinel_credentials)
            for seed in url.seeds
            if url.service
        }
        self._first_slots: list[int] = []  # of each slot range, in the order of `_masters`
        self._masters: list[RedisMaster] = []
        self._stale = True
        self._discovery_task: asyncio.Task[None] | None = None
        self._closed = False

    async def get_masters(self) -> list[RedisMaster]:
        if self._stale:
            await self._refresh_masters()
        return list(dict.fromkeys(self._masters))

    async def execute_on_masters(self, commands: Sequence[Command]) -> list[tuple[RedisNode, Any]]:
        """Returns each master with its list of replies, which may include `ResponseError`s."""
        replies: list[tuple[RedisNode, Any]] = []
        for node in await self.get_masters():
            try:
                replies.append((node, await node.execute(commands)))
            except StoreError:
                await self._invalidate_master(node)
                raise
        return replies

    async def execute(
        self, calls: Sequence[RoutedCommand], write: bool = False, may_retry: bool = True
    ) -> list[Any]:
        """Retries a command once, and a write only if it was not sent, or was rejected unrun."""
        if self._stale:
            await self._refresh_masters()
        if not self.is_cluster:
            return await self._execute_on_node(self._masters[0], calls, write, may_retry)
        groups: dict[RedisMaster, list[int]] = {}
        for index, (slot, _) in enumerate(calls):
            groups.setdefault(self._get_master(slot), []).append(index)
        pipelines = [
            self._execute_on_node(node, [calls[index] for index in indexes], write, may_retry)
            for node, indexes in groups.items()
        ]
        outcomes = await asyncio.gather(*pipelines, return_exceptions=True)
        replies: list[Any] = [None] * len(calls)
        for indexes, outcome in zip(groups.values(), outcomes, strict=True):
            if isinstance(outcome, BaseException):
                raise outcome
            for index, reply in zip(indexes, outcome, strict=True):
                replies[index] = reply
        return replies

    async def close(self) -> None:
        self._closed = self._stale = True
        if self._discovery_task is not None:
            self._discovery_task.cancel()
            await asyncio.wait([self._discovery_task])
        for node in *self._sentinels.values(), *self._data_nodes.values():
            await node.close()

    async def _execute_on_node(
        self, node: RedisMaster, calls: Sequence[RoutedCommand], write: bool, may_retry: bool
    ) -> list[Any]:
        if not calls:
            return []
        commands = [command for _, command in calls]
        try:
            if write:
                replies = await node.write(commands, self.check_settings)
            else:
                replies = await node.read(commands)
        except StoreError as error:
            await self._invalidate_master(node)
            is_replaced = isinstance(error, MissingReplicaError | NotMasterError)
            if may_retry and (
                isinstance(error, CommandNotSentError) or (is_replaced and not write)
            ):
                return await self.execute(calls, write, may_retry=False)
            raise
        failed = [index for index, reply in enumerate(replies) if isinstance(reply, ResponseError)]
        if failed:
            await self._invalidate_master(node)
            for index in failed:
                if not (may_retry and isinstance(replies[index], MovedError | ReadOnlyError)):
                    raise build_store_error(node.name, replies[index])
            moved = await self.execute([calls[index] for index in failed], write, may_retry=False)
            for index, reply in zip(failed, moved, strict=True):
                replies[index] = reply
        return replies

    def _get_master(self, slot: int) -> RedisMaster:
        return self._masters[bisect_right(self._first_slots, slot) - 1]

    async def _invalidate_master(self, node: RedisMaster) -> None:
        """After an error, another node may be the master, even one behind the same host name."""
        self._stale = self._stale or self.is_cluster or self.url.service is not None
        await node.reset_connections()

    async def _refresh_masters(self) -> None:
        if self._closed:
            raise StoreError("the store is closed")
        # Concurrent callers share one task, so that their timeouts do not add up.
        if self._discovery_task is None or self._discovery_task.done():
            self._discovery_task = asyncio.create_task(self._discover_masters())
        task = self._discovery_task
        # Retrieves the exception even if every caller is cancelled, or asyncio would log it.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await asyncio.wait([task])
        if task.cancelled():
            raise StoreError("the store is closed")
        task.result()

    async def _discover_masters(self) -> None:
        errors = []
        for _ in list(self._seeds):
            # The seeds rotate, because one that is partitioned returns a stale topology.
            address = self._seeds.pop(0)
            self._seeds.append(address)
            try:
                ranges = await self._read_slot_ranges(address)
            except StoreError as error:
                errors.append(str(error))
                continue
            self._first_slots = [first_slot for first_slot, _ in ranges]
            self._masters = [self._get_data_node(master) for _, master in ranges]
            self._assign_record_keys()
            self._stale = False
            return
        raise StoreError("; ".join(errors[:3]))

    def _assign_record_keys(self) -> None:
        """Gives each master the first hash tag that it serves. All namespaces share its record."""
        unassigned = set(self._masters)
        for tag in itertools.chain([CATALOG], map(str, itertools.count())):
            if (master := self._get_master(key_slot(tag.encode()))) in unassigned:
                master.record_key = f"perdure:{{{tag}}}:#replicas"
                unassigned.remove(master)
                if not unassigned:
                    return

    async def _read_slot_ranges(self, address: Address) -> list[tuple[int, Address]]:
        """Returns the first slot and the master of each slot range, in slot order."""
        service = self.url.service
        seed = self._sentinels.get(address) or self._get_data_node(address)
        if service is not None:
            master = await self._query_seed(seed, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
            if master is None:
                raise StoreError(f"{seed.name} has no master named {service!r}")
            return [(0, (master[0].decode(), int(master[1])))]
        if not self.is_cluster:
            self.is_cluster = await self._detect_cluster(seed)
            if not self.is_cluster:
                return [(0, address)]
        ranges = []
        for first_slot, _, *nodes in await self._query_seed(seed, "CLUSTER", "SLOTS"):
            # The master comes first. An empty host means the host that was queried.
            addresses = [((host or b"").decode() or address[0], port) for host, port, *_ in nodes]
            self._seeds += [node for node in addresses if node not in self._seeds]
            ranges.append((first_slot, addresses[0]))
        if not ranges:
            raise StoreError(f"{seed.name} is in a Cluster whose slots are not assigned")
        return sorted(ranges)

    async def _detect_cluster(self, node: RedisNode) -> bool:
        """Also raises `SettingsError` if the server is too old or does not match the URL."""
        hello = redis_node.parse_map(await self._query_seed(node, "HELLO", 2))
        version, mode = hello["version"].decode(), hello["mode"]
        if int(version.split(".")[0]) < MIN_MAJOR_VERSION:
            raise SettingsError(f"{node.name} is version {version}; Perdure needs 7.0 or later")
        if mode == b"sentinel":
            expected = "redis+sentinel://HOSTS/NAME"
            raise SettingsError(f"{node.name} is a Sentinel, so {SETTING} must be {expected}")
        if mode != b"cluster" and len(self.url.seeds) > 1:
            raise SettingsError(f"{SETTING} names several hosts, but {node.name} is in no Cluster")
        return bool(mode == b"cluster")

    async def _query_seed(self, seed: RedisNode, *command: str | int) -> Any:
        timeout_s = DISCOVERY_TIMEOUT_S if len(self._seeds) > 1 else 0
        try:
            [reply] = await seed.execute([command], timeout_s)
        except CommandNotSentError:  # The pooled connection may have been closed.
            [reply] = await seed.execute([command], timeout_s)
        if isinstance(reply, ResponseError):
            raise build_store_error(seed.name, reply)
        return reply

    def _get_data_node(self, address: Address) -> RedisMaster:
        if address not in self._data_nodes:
            self._data_nodes[address] = RedisMaster(address, self.url)
        return self._data_nodes[address]
