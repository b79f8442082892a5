"""Which shards this coordinator owns, and how coordinators balance shards among themselves.

An owner renews a lease by committing. A shard whose fence is unchanged for the lease duration is
free, so the coordinators' clocks need not agree.
"""

import itertools
import logging
import math
from collections import defaultdict

from msgspec.structs import replace

from perdure.coordinator.cluster.shard import Fence, Shard, ShardClock, decode_fence
from perdure.shared.protocol.keys import compute_shard_index
from perdure.shared.protocol.messages import CoordinatorHeartbeat
from perdure.shared.runtime import Timing
from perdure.shared.store import Store

logger = logging.getLogger("perdure")


class Leases:
    def __init__(
        self, store: Store, address: str, timing: Timing, single_coordinator: bool
    ) -> None:
        self.shard_count = 0  # set once the store's metadata has been read
        self.shards: dict[int, Shard] = {}  # the owned shards, by index
        self.peers: dict[str, tuple[float, CoordinatorHeartbeat]] = {}  # with the time of receipt
        self.address = address
        self.single_coordinator = single_coordinator
        self.last_takeover_s = -math.inf  # of a shard that its owner did not release
        self._store = store
        self._timing = timing
        self._peer_fences: dict[int, tuple[bytes, float]] = {}  # with the time first read
        self._latest_fences: dict[int, Fence] = defaultdict(Fence)

    def handle_heartbeat(self, sender: str, heartbeat: CoordinatorHeartbeat, now_s: float) -> bool:
        """Returns whether the peer has changed in a way that may require rebalancing."""
        _, last = self.peers.get(sender, (0, None))
        if last is not None and last.sequence_number >= heartbeat.sequence_number:
            return False
        self.peers[sender] = now_s, heartbeat
        status = heartbeat.shard_epochs, heartbeat.is_stopping
        return last is None or status != (last.shard_epochs, last.is_stopping)

    async def acquire(self, now_s: float) -> list[Shard]:
        """Acquires free shards up to this coordinator's quota, and any that no peer acquires."""
        missing_count = self._compute_quotas(now_s)[self.address] - len(self.shards)
        if len(self.shards) == self.shard_count:
            return []
        lease_s, interval_s = self._timing.lease_duration_s, self._timing.heartbeat_interval_s
        candidates: list[Shard] = []
        for index, encoded in enumerate(await self._store.fences(self.shard_count)):
            if index in self.shards:
                continue
            fence = decode_fence(encoded)
            self._check_for_rollback(index, fence)
            last_encoded, since_s = self._peer_fences.get(index, (None, now_s))
            if last_encoded != encoded:
                self._peer_fences[index] = encoded, (since_s := now_s)
            unchanged_s = now_s - since_s + interval_s / 10 - fence.extra_s
            is_free = fence.owner in ("", self.address) or unchanged_s >= lease_s
            ignores_quota = self.single_coordinator or unchanged_s >= lease_s + 2 * interval_s
            if ignores_quota or (is_free and len(candidates) < missing_count):
                if fence.owner not in ("", self.address):
                    self.last_takeover_s = now_s
                epoch = self._latest_fences[index].epoch + 1
                new_fence = Fence("", epoch, fence.serial, acquired_serial=fence.serial)
                clock = ShardClock(fence.tick, fence.full_tick)
                candidates.append(Shard(index, new_fence, encoded, clock))
        if not candidates:
            return []
        results = await self._store.commit([s.begin_commit(self.address) for s in candidates])
        acquired = [shard for shard, applied in zip(candidates, results, strict=True) if applied]
        for shard in acquired:
            self.shards[shard.index] = shard
            self.record_commit(shard)
            del self._peer_fences[shard.index]
        return acquired

    def select_surplus_shards(self, now_s: float) -> list[Shard]:
        """Returns the shards to release for peers that are below their quota."""
        quotas = self._compute_quotas(now_s)
        shortfall = sum(
            max(0, quotas.get(address, 0) - len(heartbeat.shard_epochs))
            for address, (_, heartbeat) in self.peers.items()
        )
        surplus_count = max(0, min(len(self.shards) - quotas[self.address], shortfall))
        return sorted(self.shards.values(), key=lambda shard: -shard.index)[:surplus_count]

    def get_clock(self, workflow_id: str) -> ShardClock:
        return self.shards[compute_shard_index(workflow_id, self.shard_count)].clock

    def get_committed_ticks(self) -> dict[int, int]:
        return {index: self._latest_fences[index].tick for index in self.shards}

    def record_commit(self, shard: Shard) -> None:
        self._latest_fences[shard.index] = shard.fence

    async def release(self, shards: list[Shard]) -> None:
        """Marks shards as free in the store. They must already be removed from `self.shards`."""
        if shards:
            results = await self._store.commit([shard.begin_commit("") for shard in shards])
            for shard in itertools.compress(shards, results):
                self.record_commit(shard)

    def _compute_quotas(self, now_s: float) -> dict[str, int]:
        lease_s = self._timing.lease_duration_s
        self.peers = {key: peer for key, peer in self.peers.items() if now_s - peer[0] < lease_s}
        active = [address for address, (_, peer) in self.peers.items() if not peer.is_stopping]
        addresses = [self.address] if self.single_coordinator else sorted([self.address, *active])
        quota, remainder = divmod(self.shard_count, len(addresses))
        return {address: quota + (rank < remainder) for rank, address in enumerate(addresses)}

    def _check_for_rollback(self, index: int, fence: Fence) -> None:
        latest, surviving_serial = self._latest_fences[index], fence.serial
        same_tenure = fence.acquired_serial == latest.acquired_serial
        has_new_owner = not same_tenure or fence.owner not in ("", latest.owner)
        if has_new_owner and fence.serial >= latest.serial:
            # The new owner's commits may have raised the serial past those that were lost.
            surviving_serial = fence.acquired_serial
        if surviving_serial < latest.serial:
            logger.error(
                "the store went back in time: shard %d lost its last %d commits. Histories are "
                "consistent, but steps acknowledged in those commits are gone and may run again",
                index,
                latest.serial - surviving_serial,
            )
        self._latest_fences[index] = replace(fence, epoch=max(fence.epoch, latest.epoch))
