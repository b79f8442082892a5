"""Creates the store and the transport that the settings select.

The client libraries are slow to import, so each is imported only when it is selected.
"""

import inspect
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from perdure.shared.config.settings import Settings
from perdure.shared.config.urls import POSTGRES_SCHEMES, REDIS_SCHEMES, parse_scheme
from perdure.shared.errors import SettingsError
from perdure.shared.messaging.transports.unix_socket import SocketTransport, UnixSocketServer
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.storage.stores.sqlite_file import StoreLockedError as StoreLockedError
from perdure.shared.storage.stores.sqlite_file import StoreMissingError as StoreMissingError
from perdure.shared.store import Store
from perdure.shared.transport import Transport
from perdure.shared.transport.hub import Hub

STORE_ENTRY_POINT_GROUP = "perdure.stores"
TRANSPORT_ENTRY_POINT_GROUP = "perdure.transports"
AMQP_SCHEMES = ("amqp", "amqps")


async def open_store(settings: Settings, *, create: bool = False) -> Store:
    """Opens the services' store, or else the SQLite file, which `create` creates and locks."""
    if settings.store_url:
        return await connect_store(settings.store_url, settings.namespace)
    if not settings.redis_url:
        return SqliteStore(settings.db, settings.namespace, create=create)
    from perdure.shared.storage.stores.redis import RedisStore

    return await RedisStore.connect(settings.redis_url, settings.namespace)


async def connect_store(url: str, namespace: str, setting: str = "PERDURE_STORE_URL") -> Store:
    """Opens the store for the scheme of `url`. Errors refer to the URL as `setting`."""
    scheme = parse_scheme(url)
    if scheme in REDIS_SCHEMES:
        from perdure.shared.storage.stores.redis import RedisStore

        try:
            return await RedisStore.connect(url, namespace)
        except SettingsError as error:
            raise SettingsError(str(error).replace("PERDURE_REDIS_URL", setting)) from None
    if scheme in POSTGRES_SCHEMES:
        if find_spec("asyncpg") is None:
            raise SettingsError(f"{setting} is a PostgreSQL URL: install perdure[postgres]")
        from perdure.shared.storage.stores.postgres import PostgresStore

        return await PostgresStore.connect(url, namespace, setting)
    built_in_schemes = POSTGRES_SCHEMES + REDIS_SCHEMES
    result = _load_plugin(STORE_ENTRY_POINT_GROUP, setting, url, built_in_schemes)(url, namespace)
    store: Store = await result if inspect.isawaitable(result) else result
    return store


async def require_durable(store: Store, settings: Settings) -> None:
    """Raises `SettingsError` if the store is configured to lose data, unless `accept_data_loss`.

    A store whose durability depends on a server's settings has a method with this name.
    """
    if check_durability := getattr(store, "require_durable", None):
        await check_durability(accept_data_loss=settings.accept_data_loss)


def create_transport(settings: Settings) -> Transport:
    """Returns an unopened transport for the scheme of `amqp_url`, or else for the Unix socket."""
    if not settings.amqp_url:
        return SocketTransport(settings.db, settings.namespace)
    return _load_transport_factory(settings.amqp_url)(settings.amqp_url, settings.namespace)


async def serve_hub(hub: Hub, settings: Settings) -> UnixSocketServer:
    """Starts a server through which `create_transport` reaches `hub` from other processes."""
    return await UnixSocketServer(hub, settings.db, settings.namespace).start()


def _load_transport_factory(url: str) -> Callable[[str, str], Transport]:
    if parse_scheme(url) in AMQP_SCHEMES:
        from perdure.shared.messaging.transports.rabbitmq import RabbitTransport

        return RabbitTransport
    return _load_plugin(TRANSPORT_ENTRY_POINT_GROUP, "PERDURE_AMQP_URL", url, AMQP_SCHEMES)


def _load_plugin(
    group: str, setting: str, url: str, built_in_schemes: Sequence[str]
) -> Callable[[str, str], Any]:
    """Returns the entry point in `group` whose name is the scheme of `url`."""
    from importlib.metadata import entry_points

    plugins, scheme = entry_points(group=group), parse_scheme(url)
    if scheme is None or scheme not in plugins.names:
        schemes = ", ".join(f"{name}://" for name in [*built_in_schemes, *sorted(plugins.names)])
        raise SettingsError(f"{setting} must start with one of {schemes}")
    factory: Callable[[str, str], Any] = plugins[scheme].load()
    return factory
