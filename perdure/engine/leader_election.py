"""Elects the one process that coordinates an embedded file.

The process that holds the file's lock is the leader: it runs the coordinator and an in-memory
broker. Followers reach that broker through a Unix socket, and poll the lock to take over.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from perdure.shared.backends import StoreLockedError, create_transport, open_store, serve_hub
from perdure.shared.backoff import retry_with_backoff
from perdure.shared.config.settings import Settings
from perdure.shared.errors import Unavailable
from perdure.shared.runtime import Runtime
from perdure.shared.storage.stores.sqlite_file import lock_file
from perdure.shared.store import StoreError
from perdure.shared.transport import Transport, TransportError
from perdure.shared.transport.hub import Hub, InMemoryTransport

if TYPE_CHECKING:
    from perdure.coordinator import Coordinator

logger = logging.getLogger("perdure")

LOCK_POLL_INTERVAL_S = 0.1
ELECTION_TIMEOUT_S = 4.0  # a leader holds the lock briefly before and after it serves the socket
ELECTION_RETRY_DELAY_S = 0.02
NO_MEMBERS_DISCOVERY_TIMEOUT_S = 0.2


class SwitchableTransport:
    """Delegates to the in-memory broker in the leader, and to the socket in a follower."""

    def __init__(self, election: LeaderElection) -> None:
        self._election = election
        self.delegate: Transport | None = None
        self._on_reconnected: Callable[[], None] = lambda: None

    async def open(
        self,
        addresses: Sequence[str],
        receive: Callable[[bytes], None],
        reconnected: Callable[[], None],
    ) -> None:
        self._open_arguments = (addresses, receive, reconnected)
        await self._election.add_transport(self)
        self._on_reconnected = reconnected  # not earlier: the first connection is no reconnection

    def send(self, address: str, frame: bytes) -> None:
        if self.delegate is not None:
            self.delegate.send(address, frame)

    def is_in_process(self, address: str) -> bool:
        return isinstance(self.delegate, InMemoryTransport) and self.delegate.is_in_process(address)

    def set_aside(self, frame: bytes) -> None:
        """Drops the frame: an embedded engine has no dead-letter queue."""

    async def close(self) -> None:
        self._election.transports.remove(self)
        await self.close_delegate()

    async def open_delegate(self, delegate: Transport) -> None:
        await delegate.open(*self._open_arguments)
        self.delegate = delegate
        self._on_reconnected()

    async def close_delegate(self) -> None:
        delegate, self.delegate = self.delegate, None
        if delegate is not None:
            await delegate.close()


class LeaderElection:
    """Ensures that the file has a leader while any task of this process is in `ensure_leader`."""

    def __init__(self, settings: Settings, runtime: Runtime, *, create_file: bool) -> None:
        self.transports: list[SwitchableTransport] = []
        self._coordinator: Coordinator | None = None  # the latest that this process has run
        self._on_elected: Callable[[Coordinator], None] = lambda _: None
        self._settings = settings
        self._runtime = runtime
        self._create_file = create_file
        self._participant_count = 0
        self._lock = asyncio.Lock()  # FIFO, so a client's concurrent calls keep their order
        self._hub: Hub | None = None
        self._leader_resources = contextlib.AsyncExitStack()
        self._takeover_task: asyncio.Task[None] | None = None

    @property
    def is_leader(self) -> bool:
        return self._hub is not None

    def observe_coordinator(self, observer: Callable[[Coordinator], None]) -> None:
        """Calls `observer` with this process's coordinator, now or when it becomes the leader."""
        self._on_elected = observer
        if self._coordinator is not None:
            observer(self._coordinator)

    def create_transport(self) -> SwitchableTransport:
        return SwitchableTransport(self)

    @contextlib.asynccontextmanager
    async def ensure_leader(self) -> AsyncIterator[None]:
        self._participant_count += 1
        try:
            async with self._lock:
                if self._takeover_task is None:
                    await self._elect_leader()
                    self._takeover_task = asyncio.create_task(self._poll_for_takeover())
            yield
        finally:
            self._participant_count -= 1
            # Resign at once: a leader whose program then blocks would stall every follower.
            if not self._participant_count:
                await asyncio.shield(self._leave_election())

    async def add_transport(self, transport: SwitchableTransport) -> None:
        async with self._lock:
            self.transports.append(transport)
            try:
                if self._participant_count:
                    await self._elect_leader()
            except BaseException:
                self.transports.remove(transport)
                raise

    async def wait_for_leader(self) -> None:
        """Returns once the leader is reachable. It may hold the lock and still be creating `db`."""
        probe = self.create_transport()
        await probe.open([f"probe-{self._runtime.generate_id()}"], lambda _: None, lambda: None)
        await probe.close()

    async def try_connect_to_leader(self) -> bool:
        """Connects the transports if there is a leader. Never makes this process the leader."""
        async with self._lock:
            if not self._participant_count:
                await self._disconnect_transports()  # the previous leader may have exited
            try:
                await self._connect_transports()
            except TransportError:
                return False
            return True

    def lock_members_file(
        self, operation: int = fcntl.LOCK_SH
    ) -> contextlib.AbstractContextManager[None]:
        """A process with a worker holds the shared lock, so a new leader awaits its heartbeat."""
        return lock_file(f"{self._settings.db}.members", operation)

    def has_members(self) -> bool:
        try:
            with self.lock_members_file(fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

    async def _elect_leader(self) -> None:
        """Becomes the leader if the lock is free, and connects the transports to the leader."""

        async def try_election() -> None:
            if not self.is_leader:
                await self._try_become_leader()
            await self._connect_transports()

        try:
            await retry_with_backoff(
                try_election,
                TransportError,
                initial_delay_s=ELECTION_RETRY_DELAY_S,
                max_delay_s=ELECTION_RETRY_DELAY_S,
                timeout_s=ELECTION_TIMEOUT_S,
            )
        except (StoreError, TransportError) as error:
            raise Unavailable(str(error)) from None

    async def _connect_transports(self) -> None:
        for transport in list(self.transports):
            if transport.delegate is None:
                delegate = self._hub.connect() if self._hub else create_transport(self._settings)
                await transport.open_delegate(delegate)

    async def _disconnect_transports(self) -> None:
        for transport in list(self.transports):
            await transport.close_delegate()

    async def _try_become_leader(self) -> None:
        settings, runtime = self._settings, self._runtime
        if not self._create_file and not os.path.exists(settings.db):
            raise StoreError(f"{settings.db} has been deleted")
        try:
            store = await open_store(settings, create=True)
        except StoreLockedError:
            return
        from perdure.coordinator import Coordinator  # slow to import, and a follower needs none

        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(store.close)
            hub = Hub()
            stack.push_async_callback((await serve_hub(hub, settings)).close)
            if not self.has_members():
                timing = replace(runtime.timing, discovery_timeout_s=NO_MEMBERS_DISCOVERY_TIMEOUT_S)
                runtime = replace(runtime, timing=timing)
            coordinator = Coordinator(
                store, hub.connect(), runtime, name=settings.name, shards=1, single_coordinator=True
            )
            await coordinator.start()
            stack.push_async_callback(coordinator.stop)
            await self._disconnect_transports()
            self._hub, self._coordinator = hub, coordinator
            self._leader_resources = stack.pop_all()
        self._on_elected(coordinator)

    async def _poll_for_takeover(self) -> None:
        last_error = ""
        while not self.is_leader:
            await asyncio.sleep(LOCK_POLL_INTERVAL_S)
            try:
                async with self._lock:
                    await self._elect_leader()
            except Exception as error:
                if str(error) != last_error:
                    last_error = str(error)
                    logger.error("cannot take over %s: %s", self._settings.db, last_error)

    async def _leave_election(self) -> None:
        async with self._lock:
            if self._participant_count:  # another task joined while this one waited for the lock
                return
            if self._takeover_task is not None:
                self._takeover_task.cancel()
                self._takeover_task = None
            if self.is_leader:
                self._hub = None
                await self._leader_resources.aclose()
                await self._disconnect_transports()
