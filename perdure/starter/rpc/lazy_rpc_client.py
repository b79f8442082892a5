"""An RPC client that connects at its first call."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextvars import Context
from typing import Any

from perdure.shared.protocol.messages import StatusResponse
from perdure.shared.protocol.requests import AnyRequest, Reply
from perdure.shared.runtime import Runtime
from perdure.shared.transport import Transport
from perdure.starter.rpc.rpc_client import RpcClient, Topic


class LazyRpcClient(RpcClient):
    """A worker whose activities never use their client has no connection for it."""

    def __init__(self, transport: Transport, runtime: Runtime) -> None:
        super().__init__(transport, runtime)
        self._open_task: asyncio.Task[None] | None = None
        self._is_closed = False

    async def send_request(self, request: AnyRequest) -> Reply:
        await self._ensure_open()
        return await super().send_request(request)

    async def request_status(self, *, optional: bool = False) -> list[StatusResponse]:
        await self._ensure_open()
        return await super().request_status(optional=optional)

    @contextlib.asynccontextmanager
    async def subscribe(self, topic: Topic, listener: Callable[[Any], None]) -> AsyncIterator[None]:
        await self._ensure_open()
        async with super().subscribe(topic, listener):
            yield

    async def close(self) -> None:
        self._is_closed = True
        if self._open_task is not None:
            await asyncio.gather(self._open_task, return_exceptions=True)
        await super().close()

    async def _ensure_open(self) -> None:
        if self._resend_task is None and not self._is_closed:
            if self._open_task is None or self._open_task.done():
                # The connection outlives the attempt that first needs it.
                self._open_task = asyncio.create_task(self.open(), context=Context())
            await asyncio.shield(self._open_task)
