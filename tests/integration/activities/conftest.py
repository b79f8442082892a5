import contextlib
from dataclasses import replace

import pytest

from perdure.engine.backends import open_backend
from perdure.engine.clients import open_client
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.runtime import Runtime, Timing
from tests.support.polling import wait_until


@pytest.fixture
def cluster(services_engine):
    """Coordinators, a decider and one worker for each entry of `slots`, on the real servers."""
    from perdure.engine.roles import open_coordinator, open_decider, open_worker

    @contextlib.asynccontextmanager
    async def open_cluster(*sources, slots=(10, 10), coordinators=2, heartbeat_interval_s=0.1):
        app = App(*sources)
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            backend = await enter(open_backend(Settings(**services_engine.settings)))
            timing = Timing(heartbeat_interval_s=heartbeat_interval_s)
            backend = replace(backend, runtime=Runtime(timing=timing))
            for _ in range(coordinators):
                await enter(open_coordinator(backend))
            await enter(open_decider(backend, app, ["default"]))
            client = await enter(open_client(backend))
            client.test_workers = [
                await enter(open_worker(backend, app, ["default"], count, 0)) for count in slots
            ]
            await wait_until(lambda: is_cluster_discovered(client, coordinators, len(slots)))
            yield client

    return open_cluster


async def is_cluster_discovered(client, coordinator_count, worker_count):
    replies = await client.rpc_client.request_status()
    return len(replies) == coordinator_count and all(
        len(reply.members) > worker_count for reply in replies
    )
