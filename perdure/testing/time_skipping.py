"""The test environment: the production roles on an in-memory store, with a time-skipping clock."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from perdure.coordinator import Coordinator
from perdure.engine import keywords, roles
from perdure.engine.backends import Backend
from perdure.engine.clients import open_client
from perdure.shared.config.settings import Settings
from perdure.shared.definitions import to_ms
from perdure.shared.definitions.app import App, Mock
from perdure.shared.errors import PerdureError
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.value_types import DEFAULT_QUEUE, Status
from perdure.shared.runtime import Runtime, Timing, read_wall_clock_ms
from perdure.shared.storage.stores.sqlite import MEMORY_PATH, SqliteStore
from perdure.shared.transport.hub import Hub
from perdure.starter import Client
from perdure.starter.records import to_datetime, to_epoch_ms
from perdure.starter.rpc.outcomes import build_stuck_error
from perdure.testing.clock import SkippingClock
from perdure.testing.idle_detection import TrackingRpcClient

logger = logging.getLogger("perdure")

POLL_INTERVAL_S = 0.005
QUEUE_CHECK_INTERVAL_S = 0.05
INTERRUPT_DELAY_S = 0.05  # lets short activities finish before `advance` interrupts them
MAX_DELIVERY_ITERATIONS = 8  # more event loop iterations than a message takes between two roles
WARNING_DELAY_S = 5.0
# No fix is deployed during a test, so a stuck run need not be retried every skipped minute.
TIMING = Timing(max_decision_retry_delay_s=365 * 86_400)


class Environment:
    """Skips time while the engine is idle and the test is only waiting for a workflow."""

    def __init__(
        self,
        client: Client,
        rpc_client: TrackingRpcClient,
        coordinator: Coordinator,
        clock: SkippingClock,
        serve_queue: Callable[[str], Awaitable[bool]],
        skip_time: bool,
    ) -> None:
        self.client = client
        self._rpc_client = rpc_client
        self._coordinator = coordinator
        self._clock = clock
        self._serve_queue = serve_queue
        self._skip_time = skip_time
        self._has_warned = False
        self._batch_count = 0
        self._batch_finished = asyncio.Event()
        self._clock_lock = asyncio.Lock()
        coordinator.set_idle_callback(self._handle_batch_finished)

    def now(self) -> datetime:
        return to_datetime(self._clock.now_ms())

    async def advance(self, duration: float | timedelta, *, interrupt: bool = False) -> None:
        """Advances the clock one timer at a time, and returns when all due work has finished.

        Time is not skipped while an activity is running, unless `interrupt` is set.
        """
        end_ms = self._clock.now_ms() + to_ms("duration", duration)
        async with self._clock_lock:
            while True:
                due_ms = await self._wait_until_idle(end_ms, interrupt)
                if self._clock.now_ms() >= end_ms and not 0 < due_ms <= end_ms:
                    return
                await self._skip_to(min(due_ms or end_ms, end_ms))

    async def _run(self) -> None:
        """The background task: serves new queues, skips time and fails calls that cannot finish."""
        loop = asyncio.get_running_loop()
        last_queue_check_s = loop.time()
        while True:
            try:
                async with self._clock_lock:
                    if await self._try_skip_time():
                        continue
                    # A queue can also come into use while the engine is busy with an activity.
                    if loop.time() - last_queue_check_s > QUEUE_CHECK_INTERVAL_S:
                        last_queue_check_s = loop.time()
                        await self._serve_new_queues()
            except Exception as error:  # the test would otherwise wait forever
                for request_id in self._rpc_client.tracked_calls:
                    self._rpc_client.abort_call(request_id, error)
            await self._wait_for_batch()

    async def _try_skip_time(self) -> bool:
        is_test_idle = self._rpc_client.is_test_idle
        if self._coordinator.get_idle_deadline_ms() is None or not is_test_idle():
            return False
        due_ms = await self._get_stable_deadline_ms()
        if due_ms is None or await self._abort_blocked_calls(has_timers=bool(due_ms)):
            return False
        if not due_ms and self._rpc_client.unchanged_s > WARNING_DELAY_S and not self._has_warned:
            self._has_warned = True
            logger.warning("the test is waiting with no task or timer left; is a signal missing?")
        if not (due_ms and self._skip_time and is_test_idle()):
            return False
        if self._coordinator.get_idle_deadline_ms() == due_ms:
            await self._skip_to(due_ms)
        return True

    async def _wait_until_idle(self, end_ms: int, interrupt: bool) -> int:
        """Returns the next deadline, or 0. The clock runs meanwhile, and may reach `end_ms`."""
        loop = asyncio.get_running_loop()
        start_s, has_warned, min_wait_s = loop.time(), False, INTERRUPT_DELAY_S if interrupt else 1
        while (due_ms := await self._get_stable_deadline_ms()) is None:
            elapsed_s = loop.time() - start_s
            if elapsed_s > min_wait_s and (interrupt or self._clock.now_ms() >= end_ms):
                return 0
            if elapsed_s > WARNING_DELAY_S and not has_warned:
                has_warned = True
                logger.warning("advance() is waiting for an activity; interrupt=True does not wait")
            await self._wait_for_batch()
        return due_ms

    async def _get_stable_deadline_ms(self) -> int | None:
        """Returns the next deadline, 0 if there is none, or None if the engine is busy.

        First it lets messages in flight arrive, and serves every queue that is in use.
        """
        while self._coordinator.get_idle_deadline_ms() is not None:
            batch_count = self._batch_count
            has_new_queues = await self._serve_new_queues()
            for _ in range(MAX_DELIVERY_ITERATIONS):
                await asyncio.sleep(0)
            if not has_new_queues and batch_count == self._batch_count:
                return self._coordinator.get_idle_deadline_ms()
        return None

    async def _serve_new_queues(self) -> bool:
        infos = await self.client.queues()
        return any([await self._serve_queue(info.queue) for info in infos if not info.workers])

    async def _skip_to(self, time_ms: int) -> None:
        self._clock.skip_to(time_ms)
        self._coordinator.request_batch()
        await asyncio.sleep(0)

    async def _abort_blocked_calls(self, *, has_timers: bool) -> bool:
        """Fails each call that in production would wait for a deployment. Returns whether any."""
        has_stuck_runs = bool([run async for run in self.client.list(status=Status.STUCK)])
        if not has_stuck_runs and (
            has_timers or all(info.workers for info in await self.client.queues())
        ):
            return False
        has_aborted = False
        for request_id, (request, _) in list(self._rpc_client.tracked_calls.items()):
            if error := await self._find_blocking_error(request.workflow_id, has_timers, set()):
                self._rpc_client.abort_call(request_id, error)
                has_aborted = True
        return has_aborted

    async def _find_blocking_error(
        self, workflow_id: str, has_timers: bool, visited_ids: set[str]
    ) -> Exception | None:
        if workflow_id in visited_ids or await self.client.reader.get_run(workflow_id) is None:
            return None
        visited_ids.add(workflow_id)
        run = await self.client.handle(workflow_id).describe()
        if run.stuck is not None:
            return build_stuck_error(workflow_id, run.stuck)
        for operation in () if has_timers else run.waiting_for:
            if "no worker serves" in operation or "no decider serves" in operation:
                return PerdureError(
                    f"workflow {workflow_id!r} would wait forever for {operation}; "
                    "add it to the environment's app, or mock it"
                )
        for child in run.children:
            if child.on_parent_close != "abandon" and (
                error := await self._find_blocking_error(child.id, has_timers, visited_ids)
            ):
                return error
        return None

    def _handle_batch_finished(self) -> None:
        self._batch_count += 1
        self._batch_finished.set()

    async def _wait_for_batch(self) -> None:
        self._batch_finished.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._batch_finished.wait(), POLL_INTERVAL_S)


@contextlib.asynccontextmanager
async def environment(
    *app: object,
    mocks: Mapping[Any, Mock] | None = None,
    queues: Sequence[str] | None = None,
    concurrency: int | None = None,
    start: datetime | None = None,
    skip_time: bool = True,
    **settings: Any,
) -> AsyncIterator[Environment]:
    """Serves `queues`, or by default every queue that is used. Ignores environment variables.

    Each decision task is also replayed from the stored history, and the decisions are compared.
    """
    unused = ("db", *keywords.SERVICE_SETTINGS, *keywords.RETENTION_SETTINGS)
    reason = "the test kit keeps every run in memory, and serves no port"
    keywords.reject_keywords(settings, unused + keywords.COMMAND_SETTINGS, reason)
    definitions = App(*app, mocks=mocks)
    clock = SkippingClock(read_wall_clock_ms() if start is None else to_epoch_ms(start))
    config = Settings(**{"name": "test", "shards": 1, **settings})
    runtime, store = Runtime(clock.now_ms, timing=TIMING), SqliteStore(MEMORY_PATH)
    backend = Backend(config, store, Hub().connect, PayloadProcessor.from_settings(config), runtime)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        enter = stack.enter_async_context
        coordinator = await enter(roles.open_coordinator(backend, single_coordinator=True))
        services = await enter(roles.open_worker_services(backend, definitions))
        # Deciders and workers that start later must still stop after the client has closed.
        enter_member = (await enter(contextlib.AsyncExitStack())).enter_async_context
        served_queues: set[str] = set()

        async def start_members(names: Sequence[str]) -> None:
            served_queues.update(names)
            await enter_member(roles.open_decider(backend, definitions, names, verify=True))
            await enter_member(
                roles.open_worker(backend, definitions, names, concurrency, 0, services=services)
            )

        async def serve_queue(queue: str) -> bool:
            is_new = queues is None and queue not in served_queues
            if is_new:
                await start_members([queue])
            return is_new

        await start_members([DEFAULT_QUEUE] if queues is None else queues)
        rpc_client = TrackingRpcClient(backend.create_transport(), runtime)
        client = await enter(open_client(backend, rpc_client, definitions.interceptors))
        client.type_catalog.wait_timeout_s = 0  # no other decider will register a type
        env = Environment(client, rpc_client, coordinator, clock, serve_queue, skip_time)
        async with roles.run_in_background(env._run()):
            yield env
