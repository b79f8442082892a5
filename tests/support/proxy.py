"""A TCP proxy on loopback that can drop or black-hole its connections."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Self

from yarl import URL

from tests.support.managed_process import LOOPBACK, find_free_port


class Proxy:
    """Forwards connections from `url` to the local server at `target_url`.

    It runs in its own thread, so that both blocking and async tests can use it. `rewrite_reply` is
    applied to each chunk of bytes from the server.
    """

    def __init__(self, target_url: str, rewrite_reply: Callable[[bytes], bytes] = bytes) -> None:
        target = URL(target_url)
        self.port = find_free_port()
        self.url = str(target.with_host(LOOPBACK).with_port(self.port))
        self.set_target(target_url)
        self._rewrite_reply = rewrite_reply
        self._reject_new = False
        self._requests_enabled = asyncio.Event()
        self._replies_enabled = asyncio.Event()
        self._connections: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def set_target(self, target_url: str) -> None:
        """Affects only new connections, like a change to a DNS name."""
        target = URL(target_url)
        self._target = (target.host, target.port)

    def drop_connections(self, *, reject_new: bool = False) -> None:
        """With `reject_new`, also drops new connections until `restore_connectivity`."""
        self._reject_new = reject_new
        self._run_on_loop(self._cancel_connections())

    def black_hole(self, *, replies_only: bool = False) -> None:
        """Keeps connections open, new ones included, but forwards nothing, not even a close.

        As on a real network, delayed bytes arrive after `restore_connectivity`, and are lost after
        `drop_connections`. With `replies_only`, the server still executes each request.
        """
        self._run_on_loop(self._set_forwarding(requests=replies_only, replies=False))

    def restore_connectivity(self) -> None:
        self._reject_new = False
        self._run_on_loop(self._set_forwarding(requests=True, replies=True))

    def _run_on_loop[T](self, coroutine: Coroutine[None, None, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _set_forwarding(self, *, requests: bool, replies: bool) -> None:
        for event, enabled in (self._requests_enabled, requests), (self._replies_enabled, replies):
            event.set() if enabled else event.clear()

    async def _cancel_connections(self) -> None:
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if self._reject_new:
            writer.transport.abort()
            return
        connection = asyncio.create_task(self._relay_connection(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.transport.abort())

    async def _relay_connection(
        self, requests: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        with contextlib.suppress(OSError):
            replies, server = await asyncio.open_connection(*self._target)
            with contextlib.closing(server):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(_copy_stream(requests, server, self._requests_enabled))
                    tasks.create_task(
                        _copy_stream(replies, client, self._replies_enabled, self._rewrite_reply)
                    )

    async def _close(self) -> None:
        self._reject_new = True
        self._listener.close()
        await self._cancel_connections()
        await self._listener.wait_closed()

    def __enter__(self) -> Self:
        self._thread.start()
        self.restore_connectivity()
        self._listener = self._run_on_loop(
            asyncio.start_server(self._accept_connection, LOOPBACK, self.port)
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._run_on_loop(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _copy_stream(
    source: asyncio.StreamReader,
    sink: asyncio.StreamWriter,
    enabled: asyncio.Event,
    rewrite: Callable[[bytes], bytes] = bytes,
) -> None:
    with contextlib.suppress(OSError):
        while chunk := await source.read(65536):
            await enabled.wait()
            sink.write(rewrite(chunk))
            await sink.drain()
    await enabled.wait()
    sink.close()
