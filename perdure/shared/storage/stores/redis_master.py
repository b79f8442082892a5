"""Reads from and writes to one master, provided that it still has its required replicas.

A master that was replaced may not know it, but the replica that was promoted has left it. So the
check that makes a write durable also keeps a replaced master from being written or read.
"""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from redis.exceptions import AskError, ResponseError

from perdure.shared.config.urls import Address
from perdure.shared.storage.stores.redis_node import (
    Command,
    PipelineExecutor,
    RedisNode,
    build_store_error,
    parse_info,
)
from perdure.shared.storage.stores.redis_replicas import (
    MissingReplicaError,
    ReplicaSet,
    ServerIdentity,
    parse_replica_addresses,
)
from perdure.shared.storage.stores.redis_scripts import build_swap_command
from perdure.shared.storage.stores.redis_url import RedisUrl
from perdure.shared.store import StoreError, is_owner_read

REPLICA_TIMEOUT_MS = 2_000
# A master with no replicas is checked at most this often. One with replicas is checked every time.
UNREPLICATED_CHECK_INTERVAL_S = 0.1
# The replication stream usually ends with a `REPLCONF GETACK` or a `PING`, or both, which a replica
# confirms up to a second later. Each of Perdure's writes is longer, because of its key's prefix.
CONTROL_BYTES = 37 + 14
POLL_INTERVAL_S = 0.001
ACK_REQUEST_DELAY_S = 0.02
UNREACHABLE_REPLICA_COUNT = 1_000
RECORD_FIELD = "replicas"
REPLICATION_INFO = ("INFO", "replication")
MEMORYDB_OS, ELASTICACHE_OS = "Amazon MemoryDB", "Amazon ElastiCache"  # `os` in `INFO`

type SettingsCheck = Callable[[str, PipelineExecutor], Awaitable[None]]  # takes the node's name


class NotMasterError(StoreError):
    """The server is a replica, for example because a failover demoted it."""


class ReplicationStatus(NamedTuple):
    replicas: ReplicaSet
    connected: list[str]
    record_update: Command | None = None  # stores `replicas`, if the stored record differs

    @property
    def missing_addresses(self) -> list[str]:
        return self.replicas.list_missing(self.connected)


def has_transaction_log(info: dict[str, str], url: RedisUrl) -> bool:
    """ElastiCache has a synchronous log only as an option of cluster mode, which `url` confirms."""
    is_elasticache_cluster = info.get("os") == ELASTICACHE_OS and info.get("cluster_enabled") == "1"
    return info.get("os") == MEMORYDB_OS or (is_elasticache_cluster and url.confirms_durability)


class RedisMaster(RedisNode):
    def __init__(self, address: Address, url: RedisUrl) -> None:
        super().__init__(address, url, url.credentials)
        self.record_key = ""  # set by the topology, because it must be in one of this node's slots
        self._replicas = ReplicaSet()  # as last seen; a Cluster can move the record's slot away
        self._wait_count = 0  # a guess of the required count, which saves a round trip
        self._identity: ServerIdentity | None = None
        self._checked_identity: ServerIdentity | None = None  # whose settings passed the check
        self._next_check_s = 0.0

    async def read(self, commands: Sequence[Command]) -> list[Any]:
        """Like `execute`, but returns once every required replica has the data that was read."""
        if asyncio.get_running_loop().time() < self._next_check_s:
            return await self.execute(commands)
        return await self.use_connection(functools.partial(self._read_and_verify, commands))

    async def write(
        self, commands: Sequence[Command], check_settings: SettingsCheck | None = None
    ) -> list[Any]:
        """Returns once every required replica has the writes.

        Calls `check_settings` before that, if the server was restarted or promoted.
        """
        has_checked_settings = check_settings is None or self._checked_identity is self._identity
        if has_checked_settings and asyncio.get_running_loop().time() < self._next_check_s:
            return await self.execute(commands)
        operation = functools.partial(self._write_and_confirm, commands, check_settings)
        return await self.use_connection(operation)

    async def read_status(self) -> ReplicationStatus:
        async def query_status(execute: PipelineExecutor) -> ReplicationStatus:
            stored, info = await execute([self._build_record_read(), REPLICATION_INFO])
            return await self._resolve_status(execute, stored, info)

        return await self.use_connection(query_status)

    async def forget_replicas(self, addresses: Sequence[str]) -> int:
        """Removes `addresses` from the record, and returns the new required count."""

        async def update_record(execute: PipelineExecutor) -> int:
            while True:
                stored, info = await execute([self._build_record_read(), REPLICATION_INFO])
                status = await self._resolve_status(execute, stored, info)
                replicas = status.replicas.remove_replicas(addresses)
                [swapped] = await execute([self._build_record_update(stored, replicas)])
                if self._require_success(swapped):
                    return replicas.required_count

        return await self.use_connection(update_record)

    async def reset_connections(self) -> None:
        self._wait_count, self._next_check_s = 0, 0.0
        await super().reset_connections()

    async def _read_and_verify(
        self, commands: Sequence[Command], execute: PipelineExecutor
    ) -> list[Any]:
        stored, *replies, info = await execute(
            [self._build_record_read(), *commands, REPLICATION_INFO]
        )
        if not _have_all_failed(replies):
            replicas, connected, _ = await self._resolve_status(execute, stored, info)
            if len(connected) < replicas.required_count:
                raise MissingReplicaError(self.name, replicas, connected)
            if replicas.required_count and not is_owner_read.get():
                await self._wait_for_replicas(execute, replicas, parse_info(info))
        return replies

    async def _wait_for_replicas(
        self, execute: PipelineExecutor, replicas: ReplicaSet, info: dict[str, str]
    ) -> None:
        """Waits until they have confirmed every write before `info`, of any connection."""
        offset = int(info["master_repl_offset"]) - CONTROL_BYTES
        clock, replication_id = asyncio.get_running_loop().time, info.get("master_replid")
        start_s = clock()
        while len(confirmed := parse_replica_addresses(info, offset)) < replicas.required_count:
            if (elapsed_s := clock() - start_s) > REPLICA_TIMEOUT_MS / 1000:
                raise MissingReplicaError(self.name, replicas, confirmed)
            await asyncio.sleep(POLL_INTERVAL_S)
            # A `WAIT` that blocks requests the replicas' offsets. A commit has sent its own, but
            # another application's write has not. An idle server can prolong it to 100 ms.
            waits = (
                [("WAIT", UNREACHABLE_REPLICA_COUNT, 1)] if elapsed_s > ACK_REQUEST_DELAY_S else []
            )
            *_, reply = await execute([*waits, REPLICATION_INFO], REPLICA_TIMEOUT_MS / 1000)
            if (info := parse_info(reply)).get("master_replid") != replication_id:
                raise NotMasterError(f"{self.name} was replaced as the master during a read")

    async def _write_and_confirm(
        self,
        commands: Sequence[Command],
        check_settings: SettingsCheck | None,
        execute: PipelineExecutor,
    ) -> list[Any]:
        """Uses one connection throughout, because `WAIT` covers only its connection's writes."""
        wait_count = self._wait_count
        stored, *results, confirmed, info = await self._execute_and_wait(
            execute, [self._build_record_read(), *commands], wait_count
        )
        if _have_all_failed(results):
            return results
        while True:
            confirmed_count = self._require_success(confirmed)
            replicas, connected, record_update = await self._resolve_status(execute, stored, info)
            self._wait_count = required_count = replicas.required_count
            if record_update is None and wait_count >= required_count:
                break
            # If another process updates the record first, the next iteration starts from that one.
            wait_count, updates = required_count, [record_update] if record_update else []
            *swapped, stored, confirmed, info = await self._execute_and_wait(
                execute, [*updates, self._build_record_read()], wait_count
            )
            if swapped:
                self._require_success(*swapped)
        if confirmed_count < required_count:
            raise MissingReplicaError(self.name, replicas, connected[:confirmed_count])
        identity = self._identity
        if check_settings is not None and identity is not self._checked_identity:
            await check_settings(self.name, execute)
            self._checked_identity = identity
        return results

    async def _execute_and_wait(
        self, execute: PipelineExecutor, commands: list[Command], wait_count: int
    ) -> list[Any]:
        """Returns the replies, then the count of replicas that confirmed, then the `INFO` reply."""
        if not wait_count:
            *replies, info = await execute([*commands, REPLICATION_INFO])
            return [*replies, 0, info]
        wait = ("WAIT", wait_count, REPLICA_TIMEOUT_MS)
        return await execute([*commands, wait, REPLICATION_INFO], REPLICA_TIMEOUT_MS / 1000)

    async def _resolve_status(
        self, execute: PipelineExecutor, stored: Any, info_reply: Any
    ) -> ReplicationStatus:
        """Takes the replies to the record's read and to `INFO replication`."""
        info = parse_info(info_reply)
        if info.get("role") == "slave":
            raise NotMasterError(f"{self.name} is a replica; expected a master")
        identity = self._identity
        if identity is None or identity.replication_id != info.get("master_replid", ""):
            identity = self._identity = await self._read_identity(execute)
        connected, self._next_check_s = parse_replica_addresses(info), 0.0
        if self._url.wait_replicas is not None:
            return ReplicationStatus(ReplicaSet(required_count=self._url.wait_replicas), connected)
        if isinstance(stored, bytes):
            self._replicas = msgspec.json.decode(stored, type=ReplicaSet)
        if identity.has_transaction_log or not (connected or self._replicas.required_count):
            now_s = asyncio.get_running_loop().time()
            self._next_check_s = now_s + UNREPLICATED_CHECK_INTERVAL_S
            return _UNREPLICATED
        replicas = self._replicas.reconcile(identity, connected)
        is_stored = isinstance(stored, bytes) and replicas == self._replicas
        # While the record's slot is being migrated, it can be neither read nor written.
        if is_stored or type(stored) is AskError:
            return ReplicationStatus(replicas, connected)
        return ReplicationStatus(replicas, connected, self._build_record_update(stored, replicas))

    async def _read_identity(self, execute: PipelineExecutor) -> ServerIdentity:
        info_reply, client_reply = await execute([("INFO",), ("CLIENT", "INFO")])
        info = parse_info(info_reply)
        address = isinstance(client_reply, bytes) and re.search(rb"laddr=(\S+)", client_reply)
        # A master that restarts from a snapshot has a former id too, but has replicated nothing.
        has_replicated = info.get("total_net_repl_input_bytes") != "0"
        return ServerIdentity(
            address=re.sub(r"[\[\]]", "", address[1].decode()) if address else "",
            run_id=info.get("run_id", ""),
            replication_id=info.get("master_replid", ""),
            promoted_from_id=info.get("master_replid2") if has_replicated else None,
            has_transaction_log=has_transaction_log(info, self._url),
        )

    def _build_record_read(self) -> Command:
        return "HGET", self.record_key, RECORD_FIELD

    def _build_record_update(self, stored: Any, replicas: ReplicaSet) -> Command:
        expected, encoded = self._require_success(stored), msgspec.json.encode(replicas)
        return build_swap_command(self.record_key, RECORD_FIELD, expected, encoded)

    def _require_success(self, reply: Any) -> Any:
        if isinstance(reply, ResponseError):
            raise build_store_error(self.name, reply)
        return reply


_UNREPLICATED = ReplicationStatus(ReplicaSet(), [])


def _have_all_failed(replies: list[Any]) -> bool:
    return isinstance(replies[0], ResponseError) and all(
        isinstance(reply, ResponseError) for reply in replies
    )
