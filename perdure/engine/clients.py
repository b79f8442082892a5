"""Opens clients on a backend."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

from perdure.engine.backends import (
    Backend,
    get_hosting_loop,
    open_backend,
    translate_connection_errors,
)
from perdure.engine.keywords import resolve_client_settings
from perdure.engine.leader_election import LeaderElection
from perdure.shared.config.settings import Settings
from perdure.shared.definitions import to_ms
from perdure.shared.errors import Unavailable
from perdure.shared.interception import BaseInterceptor, check_interceptors
from perdure.shared.protocol.messages import StatusResponse
from perdure.shared.protocol.requests import AnyRequest, CheckResult, Query, Reply
from perdure.shared.runtime import Runtime
from perdure.starter import Client, SyncClient
from perdure.starter.activity_clients import create_client
from perdure.starter.background_loop import blocked_loop_var
from perdure.starter.rpc.rpc_client import DEFAULT_TIMEOUT_S, RpcClient, Topic, waits_for_workflow

logger = logging.getLogger("perdure")


class OnDemandRpcClient(RpcClient):
    """Participates in an embedded file's election only while a call needs a coordinator.

    If no other process is the leader, this one runs the coordinator until its last call returns.
    """

    def __init__(
        self, election: LeaderElection, db: str, runtime: Runtime, timeout_s: float
    ) -> None:
        super().__init__(election.create_transport(), runtime, timeout_s=timeout_s)
        self._election = election
        self._db = db

    async def send_request(self, request: AnyRequest) -> Reply:
        self._check_open()
        self._check_engine_not_blocked()
        async with self._election.ensure_leader():
            needs_member = waits_for_workflow(request) or isinstance(request, Query)
            needs_member |= isinstance(request, CheckResult) and request.payload is not None
            if needs_member and self._election.is_leader and not self._election.has_members():
                logger.warning("no engine is running; this call waits for `perdure dev APP`")
            return await super().send_request(request)

    async def request_status(self, *, optional: bool = False) -> list[StatusResponse]:
        self._check_open()
        if optional:  # part of a read, which must not start a coordinator
            is_connected = await self._election.try_connect_to_leader()
            return await super().request_status(optional=True) if is_connected else []
        self._check_engine_not_blocked()
        async with self._election.ensure_leader():
            return await super().request_status()

    @contextlib.asynccontextmanager
    async def subscribe(self, topic: Topic, listener: Callable[[Any], None]) -> AsyncIterator[None]:
        async with self._election.ensure_leader(), super().subscribe(topic, listener):
            yield

    def _check_engine_not_blocked(self) -> None:
        if (loop := blocked_loop_var.get()) is not None and loop is get_hosting_loop(self._db):
            raise Unavailable(
                "a client from connect_sync() was called on the event loop that runs the embedded "
                "engine, and would block that engine; await the client that embedded() yields, or "
                "make the call in another thread with asyncio.to_thread()"
            )


@contextlib.asynccontextmanager
async def open_client(
    backend: Backend,
    rpc_client: RpcClient | None = None,
    interceptors: Sequence[BaseInterceptor] = (),
) -> AsyncIterator[Client]:
    rpc_client = rpc_client or RpcClient(backend.create_transport(), backend.runtime)
    client = create_client(
        backend.settings, backend.store, rpc_client, backend.payload_processor, interceptors
    )
    with translate_connection_errors():
        await client.open()
    try:
        yield client
    finally:
        await client.close()


@contextlib.asynccontextmanager
async def connect(
    settings: Settings | None = None,
    *,
    patience: float | timedelta = DEFAULT_TIMEOUT_S,
    interceptors: Iterable[BaseInterceptor] = (),
    **given: Any,
) -> AsyncIterator[Client]:
    """Opens a client of the services, or else of an embedded file that already exists.

    Keywords are settings, and override the environment. `patience` is the timeout for retrying a
    call during an outage. `interceptors` wrap its calls, the first outermost.
    """
    interceptors = check_interceptors(interceptors)
    timeout_s = to_ms("patience", patience) / 1000
    async with open_backend(resolve_client_settings(settings, given), on_demand=True) as backend:
        if backend.election is None:
            rpc_client = RpcClient(backend.create_transport(), backend.runtime, timeout_s=timeout_s)
        else:
            rpc_client = OnDemandRpcClient(
                backend.election, backend.settings.db, backend.runtime, timeout_s
            )
        async with open_client(backend, rpc_client, interceptors) as client:
            yield client


def connect_sync(
    settings: Settings | None = None,
    *,
    patience: float | timedelta = DEFAULT_TIMEOUT_S,
    interceptors: Iterable[BaseInterceptor] = (),
    **given: Any,
) -> SyncClient:
    """The blocking form of `connect`. Use it in a `with` block, or call its `close`."""
    return SyncClient(connect(settings, patience=patience, interceptors=interceptors, **given))
