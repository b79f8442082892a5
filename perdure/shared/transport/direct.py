"""Direct delivery between the roles of one node, and delivery through the broker to the rest."""

from collections.abc import Callable, Sequence

from perdure.shared.protocol.messages import COORDINATORS_TOPIC
from perdure.shared.transport import FrameHandler, Transport
from perdure.shared.transport.hub import Hub


class DirectTransport:
    """One role's transport. The roles of a node share `hub`, and each has its own `broker`."""

    def __init__(self, hub: Hub, broker: Transport) -> None:
        self.hub = hub
        self.is_delivering_directly = False  # true while `receive` handles a frame from `hub`
        self._local = hub.connect()
        self._broker = broker

    async def open(
        self, addresses: Sequence[str], receive: FrameHandler, reconnected: Callable[[], None]
    ) -> None:
        await self._broker.open(addresses, receive, reconnected)
        self._receive = receive
        # Broadcasts come only from the broker, because they are how a role detects its outage.
        topics = [COORDINATORS_TOPIC] if COORDINATORS_TOPIC in addresses else []
        self._local.subscribe([addresses[0], *topics], self._deliver_directly)

    def send(self, address: str, frame: bytes) -> None:
        """The node's coordinator gets a member's heartbeat twice, first in order with reports."""
        self._local.send(address, frame)
        if not self.is_in_process(address):
            self._broker.send(address, frame)

    def is_in_process(self, address: str) -> bool:
        return address != COORDINATORS_TOPIC and self.hub.has_listener(address)

    def set_aside(self, frame: bytes) -> None:
        self._broker.set_aside(frame)

    async def close(self) -> None:
        self._local.unsubscribe_all()
        await self._broker.close()

    def _deliver_directly(self, frame: bytes) -> None:
        self.is_delivering_directly = True
        try:
            self._receive(frame)
        finally:
            self.is_delivering_directly = False
