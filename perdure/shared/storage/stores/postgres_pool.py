"""Connections to the primary of a PostgreSQL URL, with a timeout on every statement.

asyncpg's own pool waits for the server when it discards a connection, and cannot skip a host that
does not answer, so neither would end during a network partition.
"""

import asyncio
from collections import deque
from typing import Any
from urllib.parse import parse_qsl, urlencode

import asyncpg

from perdure.shared.config.urls import build_malformed_url_error, parse_addresses, split_url
from perdure.shared.errors import SettingsError
from perdure.shared.store import StoreError

DEFAULT_PORT = 5432
DEFAULT_TIMEOUT_S = 5.0
MAX_CONNECTIONS = 4  # per process; a hosted server often allows only 100 in total
DRIVER_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
)


class PostgresPool:
    def __init__(self, url: str, setting: str) -> None:
        self._setting = setting
        self._hosts, self._timeout_s, self.confirms_durability = _parse_url(url, setting)
        self._idle_connections: list[asyncpg.Connection] = []
        self._semaphore = asyncio.Semaphore(MAX_CONNECTIONS)
        self._closed = False

    @property
    def name(self) -> str:
        return f"PostgreSQL at {self._hosts[0][0]}"

    async def fetch(self, query: str, *args: object, extra_timeout_s: float = 0) -> list[Any]:
        """Runs one statement as a transaction, and never resends it."""
        rows: list[Any] = await self._run_on_connection("fetch", query, args, extra_timeout_s)
        return rows

    async def execute_script(self, script: str) -> None:
        """Runs several statements as one transaction."""
        await self._run_on_connection("execute", script, (), self._timeout_s)

    def close(self) -> None:
        self._closed = True
        self._close_idle_connections()

    async def _run_on_connection(
        self, method: str, query: str, args: tuple[object, ...], extra_timeout_s: float
    ) -> Any:
        timeout_s = self._timeout_s + extra_timeout_s
        try:
            async with asyncio.timeout(timeout_s), self._semaphore:
                connection = await self._acquire_connection()
                try:
                    result = await getattr(connection, method)(query, *args)
                except BaseException:
                    # This also stops asyncpg from cancelling the statement, which would make a
                    # commit that is waiting for a standby visible without its confirmation.
                    connection.terminate()
                    raise
                self._idle_connections.append(connection)
        except DRIVER_ERRORS as error:
            self._close_idle_connections()  # After a failover, they lead to the former primary.
            if isinstance(error, TimeoutError):
                message = f"{self.name} timed out after {timeout_s:.3g} s"
                # A former primary may still accept connections, while no standby confirms commits.
                self._hosts.rotate(-1)
                raise StoreError(message) from None
            raise StoreError(f"a statement failed on {self.name}: {error}") from None
        if self._closed:
            self._close_idle_connections()
        return result

    def _close_idle_connections(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().terminate()

    async def _acquire_connection(self) -> asyncpg.Connection:
        if self._closed:
            raise StoreError("the store is closed")
        while self._idle_connections:
            if not (connection := self._idle_connections.pop()).is_closed():
                return connection
        errors = []
        for host in list(self._hosts):
            try:
                return await self._connect(host[1])
            except DRIVER_ERRORS as error:
                errors.append(f"cannot reach PostgreSQL at {host[0]}: {_describe_error(error)}")
                if self._hosts[0] == host:
                    self._hosts.rotate(-1)
        raise StoreError("; ".join(errors))

    async def _connect(self, dsn: str) -> asyncpg.Connection:
        try:
            # A standby would return stale state.
            connection = await asyncpg.connect(
                dsn,
                timeout=self._timeout_s / len(self._hosts),
                target_session_attrs="primary",
                server_settings={"application_name": "perdure"},
            )
        except (asyncpg.ClientConfigurationError, asyncpg.UndefinedObjectError) as error:
            raise SettingsError(f"{self._setting} has an invalid option: {error}") from None
        try:
            # A stricter default would turn a commit that waits for a fence into an error.
            await connection.execute("SET default_transaction_isolation = 'read committed'")
        except BaseException:
            connection.terminate()
            raise
        return connection


def _describe_error(error: Exception) -> str:
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return "it is a standby, and Perdure needs the primary"
    return str(error) or type(error).__name__


def _parse_url(url: str, setting: str) -> tuple[deque[tuple[str, str]], float, bool]:
    """Returns each host's address and asyncpg DSN, the timeout, and whether durability is set."""
    parts = split_url(setting, url)
    options = dict(parse_qsl(parts.query))
    try:
        timeout_s = float(options.pop("connect_timeout", DEFAULT_TIMEOUT_S))
    except ValueError:
        timeout_s = 0
    if not 0 < timeout_s <= 3600:
        raise SettingsError(
            f"connect_timeout in {setting} must be above 0 and at most 3600 seconds"
        )
    if (durability := options.pop("durability", None)) not in (None, "sync"):
        raise SettingsError(f"durability in {setting} must be 'sync', got {durability!r}")
    credentials, separator, host_list = parts.netloc.rpartition("@")
    if "@" in credentials:  # asyncpg would read the rest of the password as the host
        raise build_malformed_url_error(setting)
    if not host_list and "host" in options:  # the directory of a Unix socket
        addresses = [options["host"]]
    else:
        addresses = [
            f"{host}:{port}" for host, port in parse_addresses(setting, parts, DEFAULT_PORT)
        ]
    prefix, suffix = f"postgresql://{credentials}{separator}", f"{parts.path}?{urlencode(options)}"
    dsns = [prefix + host + suffix for host in host_list.split(",")]
    return deque(zip(addresses, dsns, strict=True)), timeout_s, durability is not None
