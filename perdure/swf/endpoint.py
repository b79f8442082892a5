"""Assembles the endpoint and serves it over HTTP."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import AsyncIterator, Mapping

from perdure.engine.backends import open_backend
from perdure.engine.http_server import serve_http
from perdure.shared.config.settings import Settings
from perdure.shared.storage.store_reader import StoreReader
from perdure.starter.rpc.rpc_client import RpcClient
from perdure.starter.rpc.session import Session
from perdure.starter.storage.run_repository import RunRepository
from perdure.swf.app import Application
from perdure.swf.context import Context
from perdure.swf.executions import ExecutionHandlers
from perdure.swf.poll_matcher import PollMatcher
from perdure.swf.retention import run_retention_sweeper
from perdure.swf.tasks import TaskHandlers
from perdure.swf.visibility import VisibilityHandlers

OPEN_FILE_LIMIT = 65_536
RPC_TIMEOUT_S = 45  # reports an outage before an SDK's own 60 s read timeout
SHUTDOWN_TIMEOUT_S = 10


@contextlib.asynccontextmanager
async def serve_endpoint(
    settings: Settings,
    listener: socket.socket,
    access_keys: Mapping[str, str],
    poll_timeout_s: float,
) -> AsyncIterator[PollMatcher]:
    raise_open_file_limit()
    async with open_backend(settings) as backend, contextlib.AsyncExitStack() as stack:
        rpc_client = RpcClient(backend.create_transport(), backend.runtime, timeout_s=RPC_TIMEOUT_S)
        await rpc_client.open()
        stack.push_async_callback(rpc_client.close)
        matcher = PollMatcher(
            backend.create_transport(), backend.runtime, settings.name, poll_timeout_s
        )
        await matcher.start()
        stack.push_async_callback(matcher.stop)

        run_repository = RunRepository(StoreReader(backend.store), None)
        context = Context(Session(rpc_client, run_repository, backend.payload_processor))
        operations = (
            context.domains.operations
            | context.workflow_types.operations
            | context.activity_types.operations
            | ExecutionHandlers(context).operations
            | VisibilityHandlers(context).operations
            | TaskHandlers(context, matcher).operations
        )
        stack.callback(asyncio.create_task(run_retention_sweeper(context)).cancel)

        async with serve_http(
            Application(operations, access_keys, backend.runtime),
            listener,
            matcher.drain,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        ):
            yield matcher


def raise_open_file_limit() -> None:
    """Each long poll holds a connection, and the default soft limit is 1,024 or lower."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(OPEN_FILE_LIMIT, hard_limit))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
