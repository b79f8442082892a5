"""The clients that activities get: those of the worker, and those of one of its subprocesses."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from perdure.shared.config.settings import Settings
from perdure.shared.interception import BaseInterceptor
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.store import Store
from perdure.starter.background_loop import LoopRunner
from perdure.starter.client import Client
from perdure.starter.rpc.bridge import Bridge, BridgedRpcClient, BridgedStore, serve_bridge
from perdure.starter.rpc.rpc_client import RpcClient
from perdure.starter.storage.archive import Archive
from perdure.starter.sync import SyncClient


def open_archive(settings: Settings) -> Archive | None:
    return Archive(settings.archive_url, settings.namespace) if settings.archive_url else None


def create_client(
    settings: Settings,
    store: Store,
    rpc_client: RpcClient,
    payload_processor: PayloadProcessor,
    interceptors: Sequence[BaseInterceptor],
) -> Client:
    return Client(
        store,
        rpc_client,
        rpc_client.runtime,
        payload_processor=payload_processor,
        archive=open_archive(settings),
        interceptors=interceptors,
    )


class WorkerClients:
    def __init__(self, client: Client, settings: Settings, store: Store) -> None:
        """`store` is the one that `client` wraps."""
        self.client = client
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.sync_client = SyncClient._wrap(client, LoopRunner(self.loop))
        self._store = store
        self._bridge_tasks: set[asyncio.Task[Any]] = set()

    async def serve_subprocess(self, connection: socket.socket) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._bridge_tasks.add(task)  # Nothing else refers to a task that waits on a stream.
        task.add_done_callback(self._bridge_tasks.discard)
        await serve_bridge(self._store, self.client.rpc_client, connection)

    async def close(self) -> None:
        for task in self._bridge_tasks:
            task.cancel()
        await asyncio.gather(*self._bridge_tasks, return_exceptions=True)
        await self.client.close()


class SubprocessClients:
    loop = None  # `client` works on any event loop.

    def __init__(
        self, descriptor: int, settings: Settings, interceptors: Sequence[BaseInterceptor]
    ) -> None:
        self._settings = settings
        self._interceptors = interceptors
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="perdure-client", daemon=True).start()
        self._bridge = Bridge(socket.socket(fileno=descriptor), self._loop)

    @cached_property
    def client(self) -> Client:
        return self._create_client()

    @cached_property
    def sync_client(self) -> SyncClient:
        return SyncClient._wrap(self._create_client(), LoopRunner(self._loop))

    def _create_client(self) -> Client:
        """A client is bound to one event loop, so the two kinds cannot share one."""
        store: Any = BridgedStore(self._bridge)
        rpc_client = BridgedRpcClient(self._bridge)
        processor = PayloadProcessor.from_settings(self._settings)
        return create_client(self._settings, store, rpc_client, processor, self._interceptors)
