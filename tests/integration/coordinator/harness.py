"""The real roles on one in-memory store. A test starts and stops each role."""

import contextlib

from perdure.coordinator import Coordinator
from perdure.engine.backends import Backend
from perdure.engine.clients import open_client
from perdure.engine.roles import open_decider, open_worker
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.runtime import Runtime, Timing
from perdure.shared.storage.stores.sqlite import MEMORY_PATH, SqliteStore
from perdure.shared.transport.hub import Hub

FAST_TIMING = Timing(heartbeat_interval_s=0.05, lease_duration_s=0.5, resend_interval_s=0.5)


class Harness(contextlib.AsyncExitStack):
    def __init__(self, *app):
        super().__init__()
        self.app = App(*app)
        self.store = SqliteStore(MEMORY_PATH)
        self.backend = Backend(
            Settings(), self.store, Hub().connect, PayloadProcessor(), Runtime(timing=FAST_TIMING)
        )
        self.coordinators = []
        self.push_async_callback(self.store.close)
        self.push_async_callback(self.stop_coordinators)

    async def start_coordinator(self, **options):
        backend = self.backend
        coordinator = Coordinator(
            backend.store, backend.create_transport(), backend.runtime, name="c", **options
        )
        await coordinator.start()
        self.coordinators.append(coordinator)
        return coordinator

    async def stop_coordinators(self, count=None):
        for coordinator in self.coordinators[:count]:
            self.coordinators.remove(coordinator)
            await coordinator.stop()

    async def start_decider(self):
        return await self.enter_async_context(open_decider(self.backend, self.app, ["default"]))

    async def start_worker(self, slots=10):
        return await self.enter_async_context(
            open_worker(self.backend, self.app, ["default"], slots, 0)
        )

    async def open_client(self):
        return await self.enter_async_context(open_client(self.backend))


def count_queued_tasks(coordinator, kind="activity"):
    return sum(row.waiting for row in coordinator.compute_backlog() if row.route.kind == kind)
