"""Reads a stream from the store, and then follows the entries that coordinators publish.

A published message is used only if it continues exactly where the reader is. After a gap, a
discard, a close, an overflow or a period without messages, the reader reads the store again.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import AsyncExitStack, aclosing
from typing import Any, cast

from msgspec import Struct

from perdure.shared.payloads.codec import get_codec
from perdure.shared.payloads.stream_items import check_stream_name
from perdure.shared.protocol import keys
from perdure.shared.protocol.messages import StreamCommitted
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.streams import (
    ITEM_SEPARATOR,
    StreamDiscard,
    StreamEntry,
    StreamState,
    decode_discard,
)
from perdure.shared.protocol.value_types import OPEN_STATUSES
from perdure.starter.rpc.session import Session
from perdure.starter.streams import run_chain
from perdure.starter.streams.cursors import CursorCodec, Position

MAX_BUFFERED_BYTES = 1024 * 1024
ENTRY_OVERHEAD_BYTES = 256  # the memory of a buffered entry, apart from its items
MAX_PAGE_ITEMS = 1_000


class StreamItem[T](Struct, frozen=True):
    cursor: str
    """Pass it as `after` to resume after this item."""
    value: T
    """If `is_reset`, an `int`: how many of the latest items to discard."""
    is_reset: bool = False

    @property
    def discard_count(self) -> int:
        """The `value` of a reset, typed as an `int`, and otherwise 0."""
        return cast("int", self.value) if self.is_reset else 0


type EncodedPage = list[StreamItem[Any]]  # each value is a payload, or the count of a reset


def decode_page(page: EncodedPage, name: str, item_type: Any) -> Iterable[StreamItem[Any]]:
    decode, label = get_codec(item_type).decode, f"an item of stream {name!r}"
    for item in page:
        yield item if item.is_reset else StreamItem(item.cursor, decode(item.value, label))


class _MessageBuffer:
    def __init__(self) -> None:
        self.messages = deque[StreamCommitted]()
        self.has_message = asyncio.Event()
        self.has_overflowed = False
        self._size_bytes = 0

    def put(self, message: StreamCommitted) -> None:
        self.has_overflowed |= self._size_bytes > MAX_BUFFERED_BYTES
        if not self.has_overflowed:
            self.messages.append(message)
            self._size_bytes += _estimate_size_bytes(message)
        self.has_message.set()

    def take(self) -> StreamCommitted:
        message = self.messages.popleft()
        self._size_bytes -= _estimate_size_bytes(message)
        return message

    def clear(self) -> None:
        self.messages.clear()
        self.has_overflowed, self._size_bytes = False, 0


def _estimate_size_bytes(message: StreamCommitted) -> int:
    return sum([len(e.items) + ENTRY_OVERHEAD_BYTES for e in message.entries], ENTRY_OVERHEAD_BYTES)


class StreamReader:
    def __init__(
        self, session: Session, workflow_id: str, name: str, after: str | None = None
    ) -> None:
        self._session = session
        self._runs = session.run_repository
        self._workflow_id = workflow_id
        self._name = check_stream_name(name)
        self._after = after
        self._cursors = CursorCodec(workflow_id, name)
        self._begin_run(Position("") if after is None else self._cursors.decode_cursor(after))

    async def resolve_start(self, run_id: str | None = None, is_pinned: bool = False) -> None:
        """Raises if the workflow or the cursor's run is absent. Call it before `iter_pages`.

        `run_id` is any run of the stream, or with `is_pinned` the first one to read.
        """
        runs, workflow_id = self._runs, self._workflow_id
        run = await runs.find_run(workflow_id, run_id) if run_id and not is_pinned else None
        run = run or await runs.get_run(workflow_id, run_id if is_pinned else None)
        if self._after is None:
            first_run = run if is_pinned else await run_chain.find_first_run(runs, run)
            self._position.run_id = first_run.run_id
            return
        cursor_run = await runs.find_run(workflow_id, self._position.run_id)
        if cursor_run is None:
            raise self._cursors.build_error(self._after, "its run has been deleted")
        if cursor_run.start_request_id != run.start_request_id:
            raise self._cursors.build_error(self._after, "it is from another start of that id")

    async def iter_pages(self) -> AsyncGenerator[EncodedPage]:
        """Ends once the workflow has closed. An empty page means that the reader has caught up."""
        buffer, is_subscribed = _MessageBuffer(), False
        async with AsyncExitStack() as stack:
            while True:
                buffer.clear()
                run = await self._runs.get_run(self._workflow_id, self._position.run_id)
                next_run_id = await run_chain.find_next_run_id(self._runs, run)
                is_retried = next_run_id is not None and run.continued_as is None
                async with aclosing(self._iter_stored_pages(run, is_retried)) as pages:
                    async for page in pages:
                        yield page
                if next_run_id is not None:
                    self._begin_run(Position(next_run_id))
                    continue
                if run.status not in OPEN_STATUSES:
                    return
                yield []
                if not is_subscribed:  # The coordinator confirms it, which causes another read.
                    topic, is_subscribed = (self._workflow_id, self._name), True
                    subscription = self._session.rpc_client.subscribe(topic, buffer.put)
                    await stack.enter_async_context(subscription)
                while (entries := await self._receive_entries(buffer)) is not None:
                    async for page in self._iter_item_pages(entries):
                        yield page

    def _begin_run(self, position: Position) -> None:
        self._position = position
        self._stored_discards: list[StreamDiscard] = []
        self._discarded_writer_ids: set[int] = set()

    async def _receive_entries(self, buffer: _MessageBuffer) -> list[StreamEntry] | None:
        """Returns the entries that follow the position, or None if the store must be read."""
        if not (buffer.messages or buffer.has_overflowed):
            buffer.has_message.clear()
            await self._session.rpc_client.wait_for_commit(self._workflow_id, buffer.has_message)
        if not buffer.messages:
            return None
        message, position = buffer.take(), self._position
        is_current = message.discard_count == len(self._stored_discards)
        skipped_count = position.entry_index - message.first_index
        if message.run_id == position.run_id and is_current and skipped_count >= 0:
            return message.entries[skipped_count:]
        return None

    async def _iter_stored_pages(self, run: Run, is_retried: bool) -> AsyncGenerator[EncodedPage]:
        stream, position = (run.streams or {}).get(self._name, StreamState()), self._position
        writer_ids = await self._read_discarded_writer_ids(run, stream, is_retried)
        end_index = position.entry_index + bool(position.item_count)
        if end_index > stream.entry_count or position.discard_count > len(writer_ids):
            cursor = self._cursors.encode_position(position)
            raise self._cursors.build_error(cursor, "it is past the end, so the store lost items")
        self._discarded_writer_ids = set(writer_ids[: position.discard_count])
        first_index = min(writer_ids[position.discard_count :], default=end_index)
        reset_count = await self._count_received_items(run, first_index, end_index)
        self._discarded_writer_ids, position.discard_count = set(writer_ids), len(writer_ids)
        if reset_count:  # The items of other writers among those are then delivered again.
            position.entry_index, position.item_count = first_index, 0
            yield [StreamItem(self._cursors.encode_position(position), reset_count, True)]
        start, stop = position.entry_index, stream.entry_count
        async for entries in self._runs.iter_stream_entries(run, self._name, start, stop):
            async for page in self._iter_item_pages(entries):
                yield page

    async def _read_discarded_writer_ids(
        self, run: Run, stream: StreamState, is_retried: bool
    ) -> list[int]:
        """A later call for the same run returns a list that extends this one."""
        key = keys.build_stream_discards_key(run.workflow_id, run.run_id, self._name)
        discards = self._stored_discards
        async for page in self._runs.iter_log_pages(run, key, len(discards), stream.discard_count):
            discards += map(decode_discard, page)
        writer_ids = [discard.writer_id for discard in discards if not discard.is_conditional]
        if is_retried:
            writer_ids += [discard.writer_id for discard in discards if discard.is_conditional]
        return writer_ids

    async def _count_received_items(self, run: Run, start: int, stop: int) -> int:
        item_count, index, position = 0, start, self._position
        async for entries in self._runs.iter_stream_entries(run, self._name, start, stop):
            for entry in entries:
                if entry.writer_id not in self._discarded_writer_ids:
                    is_partial = index == position.entry_index
                    item_count += position.item_count if is_partial else entry.item_count
                index += 1
        return item_count

    async def _iter_item_pages(self, entries: list[StreamEntry]) -> AsyncIterator[EncodedPage]:
        """Advances the position over `entries`, the first of which is at the position."""
        position, encode_position = self._position, self._cursors.encode_position
        page: EncodedPage = []
        page_bytes = 0
        for entry in entries:
            if entry.writer_id not in self._discarded_writer_ids:
                text = await self._session.payload_processor.decode_payload(entry.items)
                for payload in text.split(ITEM_SEPARATOR)[position.item_count :]:
                    position.item_count += 1
                    page.append(StreamItem(encode_position(position), payload))
                    page_bytes += len(payload)
                    if len(page) >= MAX_PAGE_ITEMS or page_bytes >= MAX_BUFFERED_BYTES:
                        yield page
                        page, page_bytes = [], 0
            position.entry_index, position.item_count = position.entry_index + 1, 0
        if page:
            yield page
