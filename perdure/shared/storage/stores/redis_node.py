"""A connection pool for one Redis server, which executes pipelines.

It uses redis-py's connections directly, because its clients resend commands, and on a Cluster they
cannot send `WAIT` on the connection that wrote.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import hiredis
from redis.asyncio import Connection, SSLConnection
from redis.exceptions import RedisError, ResponseError

from perdure.shared.config.urls import Address
from perdure.shared.storage.stores.redis_url import RedisUrl
from perdure.shared.store import StoreError

type Command = tuple[str | bytes | int, ...]

MAX_CONNECTIONS = 16
MIN_BYTES_PER_S = 2_000_000  # A large pipeline's timeout is extended by its size at this rate.


class PipelineExecutor(Protocol):
    async def __call__(self, commands: Sequence[Command], blocking_s: float = 0, /) -> list[Any]:
        """Executes `commands` on one connection. They may block for `blocking_s`."""


class CommandNotSentError(StoreError):
    """There was no connection, so no command was applied and a retry is safe."""


def build_store_error(node_name: str, error: ResponseError) -> StoreError:
    """Includes the class name, because redis-py moves the error code from the message to it."""
    code = "" if type(error) is ResponseError else f"{type(error).__name__}: "
    return StoreError(f"{node_name} rejected a command: {code}{error}")


def parse_map(reply: list[bytes]) -> dict[str, Any]:
    return dict(zip(map(bytes.decode, reply[::2]), reply[1::2], strict=True))


def parse_info(reply: bytes | ResponseError) -> dict[str, str]:
    """Returns no fields if the server rejected `INFO`, as it does for a user without permission."""
    if isinstance(reply, ResponseError):
        return {}
    return dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)


class RedisNode:
    def __init__(self, address: Address, url: RedisUrl, credentials: dict[str, Any]) -> None:
        self.name = f"Redis at {address[0]}:{address[1]}"
        self._url = url
        self._options = {"host": address[0], "port": address[1], **credentials, **(url.tls or {})}
        # `use_connection` applies one timeout to the connection and the whole pipeline.
        self._options |= {"socket_timeout": None, "socket_connect_timeout": None}
        self._pool: list[Connection] = []  # the idle connections
        self._semaphore = asyncio.Semaphore(MAX_CONNECTIONS)
        self._closed = False
        self._reset_count = 0

    async def execute(self, commands: Sequence[Command], timeout_s: float = 0) -> list[Any]:
        """Returns one reply per command. An error reply is returned as a `ResponseError`."""
        return await self.use_connection(lambda execute: execute(commands), timeout_s)

    async def use_connection[T](
        self, operation: Callable[[PipelineExecutor], Awaitable[T]], timeout_s: float = 0
    ) -> T:
        """Calls `operation`, whose pipelines all run on one connection."""
        timeout_s = timeout_s or self._url.timeout_s
        try:
            async with asyncio.timeout(timeout_s) as deadline, self._semaphore:
                reset_count, connection = self._reset_count, await self._acquire_connection()
                is_reusable = False
                try:
                    execute = functools.partial(_execute_pipeline, connection, deadline, timeout_s)
                    result = await operation(execute)
                    is_reusable = reset_count == self._reset_count and not self._closed
                finally:
                    if is_reusable:
                        self._pool.append(connection)
                    else:
                        await connection.disconnect(nowait=True)
        except TimeoutError:
            raise StoreError(f"{self.name} timed out after {timeout_s:g} s") from None
        except (RedisError, OSError) as error:
            raise StoreError(f"lost the connection to {self.name}: {error}") from None
        return result

    async def reset_connections(self) -> None:
        """Closes each connection once it is idle. New ones resolve the host name again."""
        self._reset_count += 1
        while self._pool:
            await self._pool.pop().disconnect(nowait=True)

    async def close(self) -> None:
        self._closed = True
        await self.reset_connections()

    async def _acquire_connection(self) -> Connection:
        connection = self._pool.pop() if self._pool else self._create_connection()
        try:
            if not connection.is_connected:
                await connection.connect()  # type: ignore[no-untyped-call]
            elif await connection.can_read():
                raise ConnectionError("connection closed by peer")
        except (RedisError, OSError) as error:
            self._pool.append(connection)
            await self.reset_connections()  # the others are probably dead too
            raise CommandNotSentError(f"cannot reach {self.name}: {error}") from None
        return connection

    def _create_connection(self) -> Connection:
        cls = Connection if self._url.tls is None else SSLConnection
        try:
            return cls(**self._options, protocol=2, driver_info=None)
        except RedisError as error:
            raise StoreError(f"cannot reach {self.name}: {error}") from None


async def _execute_pipeline(
    connection: Connection,
    deadline: asyncio.Timeout,
    timeout_s: float,
    commands: Sequence[Command],
    blocking_s: float = 0,
) -> list[Any]:
    now = asyncio.get_running_loop().time
    # redis-py's wrapper of this function costs a microsecond per argument.
    packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
    if (extra_s := blocking_s + len(packed) / MIN_BYTES_PER_S) > 0.1:
        timeout_s += extra_s
        deadline.reschedule(now() + timeout_s)
    await connection.send_packed_command(packed, check_health=False)
    replies: list[Any] = []
    for count in range(1, len(commands) + 1):
        try:
            replies.append(await connection.read_response())
        except ResponseError as error:
            replies.append(error)
        if count % 64 == 0 and not deadline.expired():  # progress restarts the timeout
            deadline.reschedule(now() + timeout_s)
    return replies
