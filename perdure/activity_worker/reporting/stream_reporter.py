"""Sends the stream items of attempts to the coordinators, and resends them until committed.

An attempt has one batch in flight, and the items that it writes meanwhile form the next. So a lone
item is sent at once, and a fast writer shares each commit among many items.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from msgspec import Struct

from perdure.activity_worker.execution.attempt import Attempt, Stage
from perdure.activity_worker.reporting import result_reporter
from perdure.shared.messaging.router import Router
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.messages import AppendToStreams, AttemptResult, StreamAck
from perdure.shared.protocol.streams import ITEM_SEPARATOR, StreamChunk
from perdure.shared.protocol.value_types import FailureInfo, TaskToken
from perdure.shared.runtime import find_running_loop

logger = logging.getLogger("perdure")

MAX_CHUNK_BYTES = 64 * 1024  # except for a chunk of one item
MAX_BATCH_BYTES = 512 * 1024
MAX_BATCH_ITEMS = 10_000


class AttemptBuffer(Struct):
    task_token: TaskToken
    items: deque[tuple[str, str, int]]  # stream name, payload and size. Any thread may append.
    is_scheduled: bool = False  # `_send_next_batch` will be called, so a writer need not call it
    is_sending: bool = False  # a batch is being encoded, or is in flight
    is_closed: bool = False  # its further items are dropped
    sequence_number: int = 0
    in_flight: AppendToStreams | None = None
    is_overdue: bool = False
    failure: FailureInfo | None = None  # replaces the attempt's result
    result: AttemptResult | None = None  # withheld until every item is committed


class StreamReporter:
    def __init__(
        self,
        router: Router,
        payload_processor: PayloadProcessor,
        send_result: Callable[[AttemptResult], None],
    ) -> None:
        self._router = router
        self._payload_processor = payload_processor
        self._send_result = send_result
        self._loop = asyncio.get_running_loop()
        self._context = Context()  # in an attempt's context, a task would be stopped with it
        self._encoding_tasks: set[asyncio.Task[None]] = set()
        self.buffers: dict[int, AttemptBuffer] = {}  # by nonce

    def write_item(self, attempt: Attempt, name: str, payload: str, size_bytes: int) -> None:
        """Thread-safe. It takes no lock, because a stopped attempt's thread raises at any point."""
        if attempt.stage is Stage.ENDED:
            attempt.reject_late_write(name)
            return
        task_token = attempt.task.task_token
        if (buffer := self.buffers.get(task_token.nonce)) is None:
            buffer = self.buffers.setdefault(task_token.nonce, AttemptBuffer(task_token, deque()))
        buffer.items.append((name, payload, size_bytes))
        if not buffer.is_scheduled:
            buffer.is_scheduled, loop = True, self._loop
            schedule = loop.call_soon if find_running_loop() is loop else loop.call_soon_threadsafe
            with suppress(RuntimeError):  # The event loop is closed.
                schedule(self._send_next_batch, buffer, context=self._context)

    def withhold_result(self, result: AttemptResult) -> bool:
        """Returns True if it will pass `result` to `send_result`, after the attempt's items."""
        if (buffer := self.buffers.get(result.task_token.nonce)) is None:
            return False
        buffer.result = result
        self._send_next_batch(buffer)
        return True

    def handle_ack(self, ack: StreamAck) -> None:
        buffer = self.buffers.get(ack.nonce)
        if buffer and buffer.in_flight and buffer.sequence_number == ack.sequence_number:
            buffer.in_flight, buffer.is_sending, buffer.is_closed = None, False, ack.is_rejected
            self._send_next_batch(buffer)

    def resend_batches(self, resend_all: bool) -> None:
        """A batch is overdue if the previous call saw it too."""
        for buffer in list(self.buffers.values()):
            if buffer.in_flight is not None and (resend_all or buffer.is_overdue):
                self._router.send(buffer.task_token.workflow_id, buffer.in_flight)
            buffer.is_overdue = True

    def close(self) -> None:
        for task in self._encoding_tasks:
            task.cancel()

    def _send_next_batch(self, buffer: AttemptBuffer) -> None:
        if buffer.is_sending:
            return
        buffer.is_scheduled = False  # before the test, so that a concurrent write is not missed
        if buffer.is_closed:
            buffer.items.clear()
        elif buffer.items:
            buffer.is_scheduled = buffer.is_sending = True
            buffer.sequence_number += 1
            chunks = _take_chunks(buffer.items)
            batch = AppendToStreams(buffer.task_token, buffer.sequence_number, chunks)
            if self._payload_processor.is_passthrough:
                self._send_batch(buffer, batch)
            else:
                task = self._loop.create_task(self._encode_and_send(buffer, batch))
                self._encoding_tasks.add(task)
                task.add_done_callback(self._encoding_tasks.discard)
            return
        if (result := buffer.result) and self.buffers.pop(buffer.task_token.nonce, None):
            if buffer.failure is not None:
                task_token, elapsed_ms = result.task_token, result.elapsed_ms
                result = AttemptResult(task_token, "failed", elapsed_ms, None, buffer.failure)
            self._send_result(result)

    def _send_batch(self, buffer: AttemptBuffer, batch: AppendToStreams) -> None:
        buffer.in_flight, buffer.is_overdue = batch, False
        self._router.send(batch.task_token.workflow_id, batch)

    async def _encode_and_send(self, buffer: AttemptBuffer, batch: AppendToStreams) -> None:
        encode = self._payload_processor.encode_payloads
        try:
            self._send_batch(buffer, await result_reporter.retry_while_unavailable(encode, batch))
        except Exception as error:
            logger.exception("cannot encode a stream item of %r", batch.task_token.workflow_id)
            # The exception's message is omitted, because it might quote the unencoded item.
            message = "the payload codec or the blob store rejected a stream item"
            message += "; see the worker's log"
            buffer.failure = FailureInfo(type(error).__name__, message, retryable=False)
            buffer.is_sending, buffer.is_closed = False, True
            self._send_next_batch(buffer)


def _take_chunks(items: deque[tuple[str, str, int]]) -> list[StreamChunk]:
    """Removes one batch from `items`. Only the order within each stream is kept."""
    groups: list[tuple[StreamChunk, list[str]]] = []
    open_groups: dict[str, tuple[StreamChunk, list[str]]] = {}  # by stream name
    batch_bytes = 0
    for _ in range(min(len(items), MAX_BATCH_ITEMS)):
        name, payload, size_bytes = items.popleft()
        group = open_groups.get(name)
        if group is None or group[0].size_bytes + size_bytes > MAX_CHUNK_BYTES:
            group = open_groups[name] = StreamChunk(name, "", 0, 0), []
            groups.append(group)
        group[0].size_bytes += size_bytes
        group[1].append(payload)
        if (batch_bytes := batch_bytes + size_bytes) >= MAX_BATCH_BYTES:
            break
    for chunk, payloads in groups:
        chunk.items, chunk.item_count = ITEM_SEPARATOR.join(payloads), len(payloads)
    return [chunk for chunk, _ in groups]
