"""Routes messages to each shard's owner, according to the coordinator heartbeats received."""

from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol.keys import compute_shard_index
from perdure.shared.protocol.messages import AnyMessage, CoordinatorHeartbeat


class Router:
    def __init__(self, channel: MessageChannel) -> None:
        self._channel = channel
        self._owners: list[str | None] = []
        self._epochs: list[int] = []
        self.ticks: dict[int, int] = {}  # by shard. It is replaced, and never changed in place.

    def list_coordinators(self) -> list[str]:
        return sorted({owner for owner in self._owners if owner})

    def covers_every_shard(self) -> bool:
        return bool(self._owners) and all(self._owners)

    def get_owner(self, workflow_id: str) -> str | None:
        owners = self._owners
        return owners[compute_shard_index(workflow_id, len(owners))] if owners else None

    def get_tick(self, workflow_id: str, ticks: dict[int, int] | None = None) -> int:
        """Returns a lower bound on its shard's tick. `ticks` is an earlier `self.ticks`."""
        shard = compute_shard_index(workflow_id, len(self._owners))
        return (self.ticks if ticks is None else ticks).get(shard, 0)

    def send(self, workflow_id: str, message: AnyMessage) -> bool:
        """Returns False if no owner is known. Resend when `handle_heartbeat` returns True."""
        owner = self.get_owner(workflow_id)
        if owner is not None:
            self._channel.send(owner, message)
        return owner is not None

    def handle_heartbeat(self, sender: str, heartbeat: CoordinatorHeartbeat) -> bool:
        """Returns whether any shard has a new owner or epoch, and so may have lost messages."""
        if len(self._owners) != heartbeat.shard_count:
            self._owners = [None] * heartbeat.shard_count
            self._epochs = [0] * heartbeat.shard_count
        changed, self.ticks = False, self.ticks | heartbeat.shard_ticks
        for shard, owner in enumerate(self._owners):
            epoch = heartbeat.shard_epochs.get(shard)
            if epoch is None:
                if owner == sender:
                    self._owners[shard] = None
            elif epoch > self._epochs[shard] or owner is None:
                self._owners[shard], self._epochs[shard] = sender, epoch
                changed = True
            elif owner != sender:
                # A store that rolled back reuses old epochs. Resetting the known epoch lets the
                # next claim win, and a live owner restores its epoch with its next heartbeat.
                self._epochs[shard] = 0
        return changed
