"""Which replicas must confirm a master's writes. This module does no I/O.

Any replica can be promoted, so every replica must confirm. A master forgets a replica when it
disconnects, so the replicas are recorded in Redis itself. Their count rises when one connects, and
falls only when one is promoted, or when an operator removes one.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from perdure.shared.store import StoreError

MAX_LAG_S = 2  # A healthy replica reports its offset every second.


class ServerIdentity(NamedTuple):
    address: str  # on the server's own network, which may differ from the URL
    run_id: str  # changes on a restart
    replication_id: str  # changes on a restart and on a promotion
    promoted_from_id: str | None  # the replication id of its former master
    has_transaction_log: bool  # a hosted service's log keeps each write, so replicas need not


class ReplicaSet(Struct, frozen=True):
    """The stored record. `addresses` may outnumber `required_count` while replicas are replaced."""

    master_address: str = ""
    master_run_id: str = ""
    replication_id: str = ""
    required_count: int = 0
    addresses: tuple[str, ...] = ()
    former_masters: tuple[str, ...] = ()  # the addresses of those that are not replicas yet

    def reconcile(self, master: ServerIdentity, connected: Sequence[str]) -> ReplicaSet:
        """Returns the record for the current `master` and the addresses of its replicas."""
        required_count, addresses = self.required_count, Counter(self.addresses)
        former_masters = set(self.former_masters)
        if self._was_replica(master):
            former_masters |= {self.master_address} - addresses.keys()
            required_count -= 1
            addresses -= Counter([master.address])
        # A former master is required again once it has synced, and replaces no missing replica.
        required_count += len(former_masters.intersection(connected))
        former_masters.difference_update(connected)
        if len(connected) > required_count:  # new replicas have replaced the former masters
            former_masters.clear()
        if len(connected) >= required_count:
            required_count, addresses = len(connected), Counter()
        return ReplicaSet(
            master_address=master.address,
            master_run_id=master.run_id,
            replication_id=master.replication_id,
            required_count=required_count,
            addresses=tuple(sorted((addresses | Counter(connected)).elements())),
            former_masters=tuple(sorted(former_masters)),
        )

    def list_missing(self, connected: Sequence[str]) -> list[str]:
        return list((Counter(self.addresses) - Counter(connected)).elements())

    def remove_replicas(self, addresses: Sequence[str]) -> ReplicaSet:
        remaining = tuple(self.list_missing(addresses))
        required_count = min(self.required_count, len(remaining))
        return replace(self, required_count=required_count, addresses=remaining)

    def _was_replica(self, master: ServerIdentity) -> bool:
        if master.run_id == self.master_run_id:  # It may have been demoted, but has synced nothing.
            return False
        # A replica that is promoted by restarting it has no `promoted_from_id`.
        has_replica_address = master.address in set(self.addresses) - {self.master_address}
        return master.promoted_from_id == self.replication_id or has_replica_address


class MissingReplicaError(StoreError):
    """Fewer than the required replicas are connected, or confirmed a write."""

    def __init__(self, node_name: str, replicas: ReplicaSet, available: Sequence[str]) -> None:
        self.problem = (
            f"{node_name}: only {len(available)} of {replicas.required_count} replicas confirmed"
        )
        self.fix = "restore the replicas, or lower wait_replicas in the URL"
        if missing := replicas.list_missing(available):
            self.problem += f"; missing: {', '.join(missing)}"
            self.fix = (
                "restore the replica, or remove it permanently and run "
                f"`perdure forget-replica {' '.join(missing)}`"
            )
        super().__init__(f"{self.problem}. To resume, {self.fix}")


def parse_replica_addresses(info: dict[str, str], min_offset: int = 0) -> list[str]:
    """Returns the replicas in `INFO` that have synced and respond, the most up-to-date first.

    Omits those that have not confirmed the replication stream up to `min_offset`.
    """
    replicas = [
        dict(field.partition("=")[::2] for field in value.split(","))
        for value in info.values()
        if ",state=online," in value
    ]
    replicas.sort(key=lambda replica: -int(replica["offset"]))
    return [
        f"{replica['ip']}:{replica['port']}"
        for replica in replicas
        # A backup tool, such as `redis-cli --rdb`, has port 0 and cannot be promoted.
        if replica["port"] != "0" and int(replica["lag"]) <= MAX_LAG_S
        if int(replica["offset"]) >= min_offset
    ]
