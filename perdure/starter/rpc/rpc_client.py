"""Routes a request to the coordinator that owns its workflow, and resends it until the reply.

Requests to one workflow keep their order. They are sent in batches of one frame, and only after
the coordinator has received the previous batch, so a later request cannot pass a lost frame.
"""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec import Struct

from perdure.shared.errors import OutcomeUnknown, Unavailable
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.messaging.router import Router
from perdure.shared.protocol import messages, requests
from perdure.shared.protocol.messages import COORDINATORS_TOPIC, EventsCommitted, StatusResponse
from perdure.shared.protocol.requests import (
    AnyRequest,
    AwaitResult,
    AwaitUpdate,
    ChangeRequest,
    Query,
    Reply,
    Start,
    Update,
)
from perdure.shared.runtime import Runtime
from perdure.shared.transport import Transport, TransportError

logger = logging.getLogger("perdure")

# A workflow id or None (all) for `EventsCommitted`; an id and a stream name for `StreamCommitted`.
type Topic = str | tuple[str, str] | None

DEFAULT_TIMEOUT_S = 60.0
MAX_BATCH_REQUESTS = 256
MAX_BATCH_CHARACTERS = 256 * 1024
ACKED_RESEND_FACTOR = 5  # multiplies the resend interval of an acknowledged request
CALLS_PER_RESEND_INTERVAL = 5_000
MAX_LOAD_FACTOR = 6
NO_COORDINATOR = "no coordinator answers; is `perdure coordinator` running in this namespace?"

# These queue behind earlier requests, but block no later one.
_READ_ONLY_TYPES = (AwaitResult, AwaitUpdate, Query, requests.CheckResult)
_ANSWERING_ROLES: dict[type, str] = {Query: "decider", requests.CheckResult: "worker"}


def waits_for_workflow(request: AnyRequest) -> bool:
    """Whether the reply depends on the progress of workflow code, and so has no time bound."""
    return (
        request.wait
        if isinstance(request, Start)
        else isinstance(request, AwaitResult | AwaitUpdate | Update)
    )


def _get_payload_length(request: AnyRequest) -> int:
    return len(getattr(request, "input", None) or getattr(request, "payload", None) or "")


class _Call(Struct, eq=False):
    request: AnyRequest
    reply: asyncio.Future[Reply]
    started_s: float  # the timeout counts from this time
    sent_s: float | None = None
    first_sent: tuple[float, int] | None = None  # by the event loop's clock and the wall clock
    awaited_run_id: str | None = None  # once it is known, a `Start` is resent as an `AwaitResult`
    is_acked: bool = False
    queue: _RequestQueue | None = None  # set while this call blocks later ones


class _RequestQueue(Struct, eq=False):
    """One workflow's batch in flight, and the calls that wait behind it."""

    in_flight: list[_Call]
    waiting: deque[_Call] | None = None


class RpcClient:
    def __init__(
        self, transport: Transport, runtime: Runtime, *, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        self.runtime = runtime
        self.timeout_s = timeout_s
        self.discovery_timeout_s = timeout_s  # applies until the first coordinator heartbeat
        self.last_heartbeat_s: float | None = None  # from any coordinator
        self.generate_id = runtime.generate_id
        self._channel = MessageChannel(transport, "client", runtime)
        self._router = Router(self._channel)
        self._calls: dict[str, _Call] = {}  # by request id
        self._queues: dict[str, _RequestQueue] = {}  # by workflow id
        self._status_responses: dict[str, dict[str, StatusResponse]] = {}  # by request id, sender
        self._subscribers: dict[Topic, list[Callable[[Any], None]]] = {}
        self._status_changed = asyncio.Event()
        self._has_warned = False
        self._resend_task: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._loop, topics = asyncio.get_running_loop(), [messages.BROADCAST_TOPIC]
        try:
            await self._channel.open(topics, self._handle_messages, self._handle_reconnect)
        except TransportError as error:
            raise Unavailable(str(error)) from None
        self._channel.send(COORDINATORS_TOPIC, messages.DiscoveryRequest())
        self._resend_task = asyncio.create_task(self._run_resend_loop())

    async def close(self) -> None:
        resend_task, self._resend_task = self._resend_task, None
        if resend_task is None:
            return
        resend_task.cancel()
        for call in list(self._calls.values()):
            self._fail_call(call, "the client was closed")
        await self._channel.close()

    def has_pending_request(self, workflow_id: str) -> bool:
        """Whether a request that changes the workflow is queued or not yet acknowledged."""
        return workflow_id in self._queues

    async def send_request(self, request: AnyRequest) -> Reply:
        """Returns the reply, even a rejection. Raises `Unavailable` or `OutcomeUnknown` if none."""
        self._check_open()
        call = _Call(request, self._loop.create_future(), self._loop.time())
        self._calls[request.request_id] = call
        queue = self._queues.get(request.workflow_id)
        if queue is not None:
            self._enqueue_call(call, queue)
        else:
            if type(request) not in _READ_ONLY_TYPES:
                call.queue = self._queues[request.workflow_id] = _RequestQueue([call])
            self._send_calls([call])
        try:
            reply = await call.reply
        finally:
            self._calls.pop(request.request_id, None)
            self._unblock_queue(call)
        if reply.error_code is requests.ErrorCode.NOT_FOUND and type(request) is Start:
            label = f"workflow {request.workflow_id!r}"
            raise OutcomeUnknown(f"{label} was started, but its run is no longer in the store")
        return reply

    def abort_call(self, request_id: str, error: Exception) -> None:
        """Makes the call raise `error`, if it is still waiting for its reply."""
        call = self._calls.get(request_id)
        if call is not None and not call.reply.done():
            call.reply.set_exception(error)

    async def request_status(self, *, optional: bool = False) -> list[StatusResponse]:
        """Returns each coordinator's status. If `optional`, waits briefly and may return none."""
        self._check_open()
        timing, request_id = self.runtime.timing, self.generate_id()
        responses = self._status_responses[request_id] = {}
        full_timeout_s = min(self.timeout_s, 2 * timing.member_timeout_s)
        timeout_s = 2 * timing.heartbeat_interval_s if optional else full_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                while not self._has_all_responses(responses):
                    self._channel.send(COORDINATORS_TOPIC, messages.StatusRequest(request_id))
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(timing.heartbeat_interval_s):
                            while not self._has_all_responses(responses):
                                self._status_changed.clear()
                                await self._status_changed.wait()
        except TimeoutError:
            if not responses and not optional:
                raise Unavailable(NO_COORDINATOR) from None
        finally:
            del self._status_responses[request_id]
        return list(responses.values())

    @contextlib.asynccontextmanager
    async def subscribe(self, topic: Topic, listener: Callable[[Any], None]) -> AsyncIterator[None]:
        """Passes each commit of `topic` to `listener`, at best effort."""
        self._check_open()
        listeners = self._subscribers.setdefault(topic, [])
        listeners.append(listener)
        self._channel.send_now(COORDINATORS_TOPIC, [_build_subscription(topic, is_new=True)])
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._subscribers[topic]

    async def wait_for_commit(self, workflow_id: str, is_committed: asyncio.Event) -> None:
        """Also returns after a heartbeat interval, because a subscription can lose messages."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.runtime.timing.heartbeat_interval_s):
                await is_committed.wait()

    def _check_open(self) -> None:
        if self._resend_task is None:
            raise Unavailable("the client is closed; use it inside its `with` block")

    def _has_all_responses(self, responses: dict[str, StatusResponse]) -> bool:
        router = self._router
        return router.covers_every_shard() and responses.keys() >= set(router.list_coordinators())

    # Ordering

    def _enqueue_call(self, call: _Call, queue: _RequestQueue) -> None:
        if queue.waiting is None:
            queue.waiting = deque()
        if not queue.waiting:
            self._request_ack(queue)
        queue.waiting.append(call)

    def _request_ack(self, queue: _RequestQueue) -> None:
        """A duplicate request gets a `RequestAck`, which unblocks `queue` before a slow reply."""
        if any(waits_for_workflow(call.request) for call in queue.in_flight):
            self._send_calls(queue.in_flight)

    def _unblock_queue(self, call: _Call) -> None:
        queue, call.queue = call.queue, None
        if queue is None:
            return
        queue.in_flight.remove(call)
        while not queue.in_flight:
            if not queue.waiting:
                del self._queues[call.request.workflow_id]
                return
            self._send_next_batch(queue, queue.waiting)

    def _send_next_batch(self, queue: _RequestQueue, waiting: deque[_Call]) -> None:
        batch: list[_Call] = []
        character_count = 0
        while waiting and len(batch) < MAX_BATCH_REQUESTS:
            character_count += _get_payload_length(waiting[0].request)
            if batch and character_count > MAX_BATCH_CHARACTERS:
                break
            call = waiting.popleft()
            if not call.reply.done():
                batch.append(call)
                call.started_s = self._loop.time()  # time in the queue does not count as an outage
                if type(call.request) not in _READ_ONLY_TYPES:
                    call.queue = queue
                    queue.in_flight.append(call)
        if batch:
            self._send_calls(batch)
        if waiting:
            self._request_ack(queue)

    def _send_calls(self, calls: list[_Call]) -> None:
        owner = self._router.get_owner(calls[0].request.workflow_id)
        if owner is None:
            return
        now_s = self._loop.time()
        if len(calls) == 1:
            self._channel.send(owner, self._prepare_copy(calls[0], now_s))
        else:
            self._channel.send_now(owner, [self._prepare_copy(call, now_s) for call in calls])

    def _prepare_copy(self, call: _Call, now_s: float) -> AnyRequest:
        request, call.sent_s = call.request, now_s
        if call.first_sent is None and isinstance(request, ChangeRequest):
            call.first_sent = now_s, self.runtime.now_ms()
            request.tick = self._router.get_tick(request.workflow_id)
        if call.awaited_run_id is not None:
            return AwaitResult(request.request_id, request.workflow_id, call.awaited_run_id)
        return request

    # Resends and timeouts

    def _resend_overdue(self, interval_s: float) -> None:
        now_s = self._loop.time()

        def is_overdue(call: _Call, factor: int = 1) -> bool:
            return call.sent_s is None or now_s - call.sent_s >= interval_s * factor

        for queue in self._queues.values():
            if is_overdue(queue.in_flight[0]):
                self._send_calls(queue.in_flight)
        for call in self._calls.values():
            if call.is_acked:
                is_due = is_overdue(call, ACKED_RESEND_FACTOR)
            else:
                is_queued = call.sent_s is None and call.request.workflow_id in self._queues
                is_read_only = type(call.request) in _READ_ONLY_TYPES
                is_due = is_read_only and not is_queued and is_overdue(call)
            if is_due:
                self._send_calls([call])
        for topic in self._subscribers:
            self._channel.send(COORDINATORS_TOPIC, _build_subscription(topic))

    async def _run_resend_loop(self) -> None:
        timing = self.runtime.timing
        while True:
            due_s = self._loop.time() + timing.heartbeat_interval_s
            await asyncio.sleep(timing.heartbeat_interval_s)
            if (blocked_s := self._loop.time() - due_s) > timing.heartbeat_interval_s:
                # Replies may be unread, so time with a blocked event loop counts to no timeout.
                for call in self._calls.values():
                    call.started_s = min(call.started_s + blocked_s, self._loop.time())
            else:
                self._expire_calls()
            # Many calls mean a long backlog at the coordinator, which resends would lengthen.
            load_factor = min(1 + len(self._calls) // CALLS_PER_RESEND_INTERVAL, MAX_LOAD_FACTOR)
            self._resend_overdue(timing.resend_interval_s * load_factor)

    def _expire_calls(self) -> None:
        now_s, timing, heartbeat_s = self._loop.time(), self.runtime.timing, self.last_heartbeat_s
        is_outage = heartbeat_s is None or now_s - heartbeat_s > timing.member_timeout_s
        for call in self._calls.values():
            elapsed_s = now_s - call.started_s
            if is_outage and elapsed_s > timing.resend_interval_s and not self._has_warned:
                self._has_warned = True
                logger.warning("%s Still trying.", NO_COORDINATOR)
            if heartbeat_s is None:
                if elapsed_s >= min(self.discovery_timeout_s, self.timeout_s):
                    self._fail_call(call, NO_COORDINATOR)
            elif elapsed_s >= self._get_timeout_s(call, is_outage):
                role = (
                    "coordinator"
                    if is_outage
                    else _ANSWERING_ROLES.get(type(call.request), "coordinator")
                )
                self._fail_call(call, f"no {role} answered in {self.timeout_s:g} s")

    def _get_timeout_s(self, call: _Call, is_outage: bool) -> float:
        request = call.request
        if type(request) in (AwaitResult, AwaitUpdate) or (
            call.is_acked and waits_for_workflow(request)
        ):
            return math.inf
        is_queued = call.queue is None and call.sent_s is None
        return math.inf if is_queued and not is_outage else self.timeout_s

    def _fail_call(self, call: _Call, reason: str) -> None:
        request = call.request
        if call.sent_s is None or type(request) in _READ_ONLY_TYPES:
            self.abort_call(request.request_id, Unavailable(reason))
        else:
            label = f"{type(request).__name__} of {request.workflow_id!r}"
            error = OutcomeUnknown(f"{reason}; the {label} may or may not have taken effect")
            self.abort_call(request.request_id, error)

    # Incoming messages

    def _handle_reconnect(self) -> None:
        self._channel.send(COORDINATORS_TOPIC, messages.DiscoveryRequest())
        for request_id in self._status_responses:
            self._channel.send(COORDINATORS_TOPIC, messages.StatusRequest(request_id))
        self._resend_overdue(0)

    def _handle_ack(self, call: _Call, ack: requests.RequestAck) -> None:
        """Keeps the request from expiring, however long the workflow takes."""
        request, call.is_acked = call.request, True
        if type(request) is Start:
            call.awaited_run_id = ack.run_id
        elif type(request) is Update:
            request.tick = max(request.tick or 0, ack.tick or 0)
        self._unblock_queue(call)

    def _handle_expiry(self, expired_call: _Call, shard_tick: int) -> None:
        """Resends a request that is recent, and expired only because a heartbeat was stale."""
        calls = expired_call.queue.in_flight if expired_call.queue else [expired_call]
        for call in calls:  # a batch is resent as a whole, to keep its order
            if call.first_sent is None or not isinstance(call.request, ChangeRequest):
                continue
            # The monotonic clock may stop while the machine is suspended.
            loop_s, wall_ms = call.first_sent
            age_s = max(self._loop.time() - loop_s, (self.runtime.now_ms() - wall_ms) / 1000)
            # The margins allow for ticks that are early, or that a commit adds together.
            age_ticks = 2 * age_s / self.runtime.timing.heartbeat_interval_s
            sent_tick = shard_tick - math.ceil(age_ticks + requests.LIFETIME_TICKS / 4)
            call.request.tick = max(call.request.tick or 0, sent_tick)
            if call.request.tick < shard_tick - requests.LIFETIME_TICKS:
                self._fail_call(call, f"no reply arrived in {age_s:.0f} s, so the request expired")
        if calls := [call for call in calls if not call.reply.done()]:
            self._send_calls(calls)

    def _handle_messages(self, sender: str, batch: list[messages.AnyMessage]) -> None:
        for message in batch:
            if type(message) is Reply:
                call = self._calls.get(message.request_id)
                if call is not None and not call.reply.done():
                    call.reply.set_result(message)
            elif type(message) is requests.RequestAck:
                if (call := self._calls.get(message.request_id)) is not None:
                    self._handle_ack(call, message)
            elif type(message) is requests.RequestExpired:
                if (call := self._calls.get(message.request_id)) is not None:
                    self._handle_expiry(call, message.tick)
            elif type(message) is messages.CoordinatorHeartbeat:
                self.last_heartbeat_s, self._has_warned = self._loop.time(), False
                self._status_changed.set()
                if self._router.handle_heartbeat(sender, message):
                    self._resend_overdue(0)
            elif type(message) is StatusResponse:
                self._status_responses.get(message.request_id, {})[sender] = message
                self._status_changed.set()
            elif type(message) is EventsCommitted:
                for topic in (None, message.workflow_id):
                    for listener in self._subscribers.get(topic, ()):
                        listener(message)
            elif type(message) is messages.StreamCommitted:
                for listener in self._subscribers.get((message.workflow_id, message.name), ()):
                    listener(message)


def _build_subscription(topic: Topic, is_new: bool = False) -> messages.Subscribe:
    if isinstance(topic, tuple):
        return messages.Subscribe(*topic, is_new)
    return messages.Subscribe(topic)
