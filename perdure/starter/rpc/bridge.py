"""Lets an activity's subprocess use its worker's connections, over a socket pair.

The subprocess has a complete `Client`, whose store and RPC calls the worker makes. That also
reaches the test kit's engine, which exists only in the worker's memory. Messages are pickled: they
pass only between a process and its own child, and user data in them is already encoded as text.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import AsyncIterator, Callable
from contextvars import Context
from functools import partial
from typing import Any

from perdure.shared.errors import OutcomeUnknown
from perdure.shared.protocol.messages import StatusResponse
from perdure.shared.protocol.requests import AnyRequest, Reply
from perdure.shared.runtime import Runtime
from perdure.shared.store import Store
from perdure.shared.transport.hub import Hub
from perdure.starter.rpc.rpc_client import RpcClient, Topic

LENGTH_BYTES = 8


def _write_message(writer: asyncio.StreamWriter, *message: object) -> None:
    if not writer.is_closing():
        data = pickle.dumps(message)
        writer.write(len(data).to_bytes(LENGTH_BYTES) + data)


async def _iter_messages(reader: asyncio.StreamReader) -> AsyncIterator[tuple[Any, ...]]:
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
            yield pickle.loads(await reader.readexactly(length))


async def serve_bridge(store: Store, rpc_client: RpcClient, connection: socket.socket) -> None:
    """Runs in the worker until the subprocess exits, and then cancels its calls."""
    reader, writer = await asyncio.open_connection(sock=connection)
    tasks: dict[int, asyncio.Task[None]] = {}

    async def run_call(call_id: int, target: str, name: str, args: Any, kwargs: Any) -> None:
        send = partial(_write_message, writer, call_id)
        try:
            if name == "subscribe":
                async with rpc_client.subscribe(args[0], partial(send, "item")):
                    send("result", None)
                    await asyncio.Future()
            method = getattr(store if target == "store" else rpc_client, name)
            send("result", await method(*args, **kwargs))
        except Exception as error:
            send("error", error)
        finally:
            del tasks[call_id]

    try:
        async for call_id, *call in _iter_messages(reader):
            if call:
                tasks[call_id] = asyncio.create_task(run_call(call_id, *call))
            elif call_id in tasks:  # A message with only an id cancels that call.
                tasks[call_id].cancel()
    finally:
        for task in tasks.values():
            task.cancel()
        writer.close()


class Bridge:
    """The subprocess's end. Its I/O runs on `loop`, and any event loop can make calls."""

    def __init__(self, connection: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._call_ids = itertools.count()
        self._receivers: dict[int, Callable[[str, Any], object]] = {}
        connect = asyncio.open_connection(sock=connection)
        reader, self._writer = (
            Context().run(asyncio.run_coroutine_threadsafe, connect, loop).result()
        )
        Context().run(asyncio.run_coroutine_threadsafe, self._receive_messages(reader), loop)

    @contextlib.asynccontextmanager
    async def open_call(
        self, *call: object, listener: Callable[[Any], None] | None = None
    ) -> AsyncIterator[Any]:
        """Yields the call's result, and on exit cancels what remains of it in the worker."""
        caller_loop, call_id = asyncio.get_running_loop(), next(self._call_ids)
        future: asyncio.Future[Any] = caller_loop.create_future()

        def handle_message(kind: str, value: Any) -> None:
            if kind == "item" and listener is not None:
                listener(value)
            elif not future.done():
                (future.set_result if kind == "result" else future.set_exception)(value)

        send = partial(self._loop.call_soon_threadsafe, _write_message, self._writer, call_id)
        self._receivers[call_id] = lambda kind, value: caller_loop.call_soon_threadsafe(
            handle_message, kind, value
        )
        try:
            send(*call)
            yield await future
        finally:
            del self._receivers[call_id]
            if listener is not None or future.cancelled():
                send()

    async def call_method(self, target: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
        async with self.open_call(target, name, args, kwargs) as result:
            return result

    async def _receive_messages(self, reader: asyncio.StreamReader) -> None:
        async for call_id, kind, value in _iter_messages(reader):
            if receiver := self._receivers.get(call_id):
                receiver(kind, value)
        for receiver in list(self._receivers.values()):
            receiver("error", OutcomeUnknown("the worker stopped before it replied"))


class BridgedStore:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def __getattr__(self, name: str) -> Any:
        return partial(self._bridge.call_method, "store", name)


class BridgedRpcClient(RpcClient):
    def __init__(self, bridge: Bridge) -> None:
        super().__init__(Hub().connect(), Runtime())  # That transport is never opened.
        self._bridge = bridge

    async def send_request(self, request: AnyRequest) -> Reply:
        reply: Reply = await self._bridge.call_method("rpc", "send_request", request)
        return reply

    async def request_status(self, *, optional: bool = False) -> list[StatusResponse]:
        return list(await self._bridge.call_method("rpc", "request_status", optional=optional))

    @contextlib.asynccontextmanager
    async def subscribe(self, topic: Topic, listener: Callable[[Any], None]) -> AsyncIterator[None]:
        async with self._bridge.open_call("rpc", "subscribe", [topic], {}, listener=listener):
            yield
