"""The public activity API: definitions, and the functions that activity code can call."""

import threading
from typing import TYPE_CHECKING

from perdure.activity_worker.context import (
    cancelled,
    complete_later,
    get_resource,
    heartbeat,
    info,
    write_stream,
)
from perdure.activity_worker.execution.attempt_info import Info
from perdure.activity_worker.execution.context_propagation import get_current_attempt
from perdure.shared.definitions import create_named_activity as named
from perdure.shared.definitions import define_activity as define
from perdure.shared.definitions.resources import define_resource as resource
from perdure.shared.runtime import find_running_loop

if TYPE_CHECKING:
    from perdure.starter import Client, SyncClient
    from perdure.starter.activity_clients import SubprocessClients, WorkerClients

__all__ = [
    "Info",
    "cancelled",
    "complete_later",
    "define",
    "get_client",
    "get_resource",
    "get_sync_client",
    "heartbeat",
    "info",
    "named",
    "resource",
    "write_stream",
]

_clients_lock = threading.Lock()


def get_client() -> Client:
    """Returns the worker's client, for an `async def` activity. The worker closes it."""
    clients, loop = _get_clients(), find_running_loop()
    if loop is None or clients.loop not in (None, loop):
        raise RuntimeError(
            "get_client() needs the worker's event loop; in a thread, call get_sync_client()"
        )
    return clients.client


def get_sync_client() -> SyncClient:
    """Returns the worker's blocking client, for a `def` activity. The worker closes it."""
    return _get_clients().sync_client


def _get_clients() -> WorkerClients | SubprocessClients:
    from perdure.starter.activity_clients import SubprocessClients, WorkerClients

    attempt = get_current_attempt()
    if attempt is None or (services := attempt.activity.services).clients is None:
        raise RuntimeError("an activity has a client only if a worker or perdure.testing runs it")
    with _clients_lock:
        if not isinstance(link := services.clients, WorkerClients | SubprocessClients):
            services.clients = SubprocessClients(link.descriptor, link.settings, link.interceptors)
    clients: WorkerClients | SubprocessClients = services.clients
    return clients
