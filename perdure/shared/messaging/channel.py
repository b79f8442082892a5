"""Batches and serializes messages into frames, and decodes the frames that arrive.

The broker's and its client's cost is per frame, so all messages sent to one address in one event
loop iteration share a frame. No timer delays a message to enlarge a batch.

If a transport has `is_in_process(address)`, a frame for such an address is the envelope as built-in
objects. The receiver then has its own copy of each record, but shares the immutable payloads.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import cast

import msgspec
from msgspec import Raw, Struct, convert, to_builtins

from perdure.shared.messaging.message_deltas import DeltaCodec, MessageDelta, MissingBase
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES
from perdure.shared.protocol.messages import (
    ActivityTask,
    AnyMessage,
    AttemptResult,
    DecisionTask,
    DecisionTaskResult,
)
from perdure.shared.protocol.requests import Message
from perdure.shared.runtime import Runtime
from perdure.shared.transport import MAX_FRAME_BYTES, Transport
from perdure.shared.transport.direct import DirectTransport

logger = logging.getLogger("perdure")

FRAGMENT_BYTES = MAX_FRAME_BYTES - 1024
REASSEMBLY_TIMEOUT_S = 60
DELTA_SIZES = range(64 * 1024, FRAGMENT_BYTES)  # a smaller message is cheaper to send whole
# A missing base delays a message past the rest of its frame, which requests would not tolerate.
DELTA_TYPES = DecisionTask, DecisionTaskResult, ActivityTask, AttemptResult


class Envelope(Struct, tag=1, array_like=True, gc=False):
    sender: str
    messages: list[AnyMessage | MessageDelta | MissingBase]
    last_delta_id: int | None = None  # of those from the receiver; release 0.1.0 accepts none
    may_have_deltas: bool = False


class Fragment(Struct, tag=2, array_like=True, gc=False):
    """A slice of an encoded `Envelope` that is larger than `MAX_FRAME_BYTES`."""

    id: str  # equal in all fragments of one envelope
    index: int
    count: int
    data: bytes


_ENVELOPE_TAG = Envelope.__struct_config__.tag
_encode = msgspec.msgpack.Encoder().encode
_decode_frame = msgspec.msgpack.Decoder[Envelope | Fragment](Envelope | Fragment).decode
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_message = msgspec.msgpack.Decoder[AnyMessage](AnyMessage).decode


class MessageChannel:
    def __init__(self, transport: Transport, role: str, runtime: Runtime) -> None:
        self.address = f"{role}-{runtime.generate_id()}"
        self._transport = transport
        self._direct = transport if isinstance(transport, DirectTransport) else None
        self._is_in_process = getattr(transport, "is_in_process", lambda _: False)
        self._runtime = runtime
        self._pending_batches: dict[str, list[AnyMessage]] = {}
        self._fragments: dict[str, dict[int, bytes]] = {}  # by id, then by index
        self._deltas = DeltaCodec()

    @property
    def is_handling_direct_frame(self) -> bool:
        """Whether the current messages bypassed the broker, and so do not show that it is up."""
        return self._direct is not None and self._direct.is_delivering_directly

    def is_local(self, address: str) -> bool:
        """Whether `address` is a role of the same node."""
        return self._direct is not None and self._direct.hub.has_listener(address)

    async def open(
        self,
        topics: Sequence[str],
        on_messages: Callable[[str, list[AnyMessage]], None],
        on_reconnect: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_messages = on_messages
        await self._transport.open([self.address, *topics], self._handle_frame, on_reconnect)

    async def close(self) -> None:
        self.flush()
        await self._transport.close()

    def send(self, address: str, message: AnyMessage) -> None:
        batch = self._pending_batches.get(address)
        if batch is not None:
            batch.append(message)
            return
        if not self._pending_batches:
            self._loop.call_soon(self.flush)
        self._pending_batches[address] = [message]

    def flush(self) -> None:
        batches, self._pending_batches = self._pending_batches, {}
        for address, batch in batches.items():
            self.send_now(address, batch)

    def send_now(self, address: str, batch: list[AnyMessage]) -> None:
        envelope = _ENVELOPE_TAG, self.address, batch, self._deltas.received_ids.get(address, 0)
        if self._is_in_process(address):
            try:
                self._transport.send(address, to_builtins(envelope, builtin_types=(bytes,)))
                return
            except TypeError:
                pass  # It has `Raw` events, which only a decoder can read.
        try:
            frame = _encode(envelope)
            has_large_messages = len(frame) > DELTA_SIZES.start * len(batch)
            if len(frame) <= MAX_FRAME_BYTES and not (
                has_large_messages and self._accepts_deltas(address)
            ):
                self._transport.send(address, frame)
                return
        except ValueError, TypeError, OverflowError:
            pass  # the fallback logs the invalid message and sends the others
        self._send_in_groups(address, batch)

    def _accepts_deltas(self, address: str) -> bool:
        return address in self._deltas.received_ids and not self._is_in_process(address)

    def _encode_message(self, address: str, message: Message) -> bytes:
        encoded = _encode(message)
        is_large = len(encoded) in DELTA_SIZES
        if is_large and isinstance(message, DELTA_TYPES) and self._accepts_deltas(address):
            workflow_id, now_s = message.task_token.workflow_id, self._loop.time()
            if delta := self._deltas.create_delta(address, workflow_id, encoded, now_s):
                return _encode(delta)
        return encoded

    def _send_in_groups(self, address: str, batch: Sequence[Message]) -> None:
        group: list[Raw] = []
        group_bytes = 0
        for message in batch:
            try:
                encoded = self._encode_message(address, message)
            except ValueError, TypeError, OverflowError:
                logger.exception("dropped a %s that cannot be encoded", type(message).__name__)
                continue
            if group and group_bytes + len(encoded) > FRAGMENT_BYTES:
                self._send_group(address, group)
                group, group_bytes = [], 0
            group.append(Raw(encoded))
            group_bytes += len(encoded)
        self._send_group(address, group)

    def _send_group(self, address: str, group: list[Raw]) -> None:
        last_delta_id = self._deltas.received_ids.get(address, 0)
        frame = _encode((_ENVELOPE_TAG, self.address, group, last_delta_id, True))
        if len(frame) <= MAX_FRAME_BYTES:
            self._transport.send(address, frame)
            return
        envelope_id = self._runtime.generate_id()
        offsets = range(0, len(frame), FRAGMENT_BYTES)
        for index, offset in enumerate(offsets):
            data = frame[offset : offset + FRAGMENT_BYTES]
            self._transport.send(address, _encode(Fragment(envelope_id, index, len(offsets), data)))

    def _handle_frame(self, frame: bytes | tuple[object, ...]) -> None:
        try:
            if isinstance(frame, tuple):
                decoded: Envelope | Fragment = convert(frame, Envelope, builtin_types=(bytes,))
            else:
                decoded = _decode_frame(frame)
            envelope = self._add_fragment(decoded) if isinstance(decoded, Fragment) else decoded
            if envelope is not None and envelope.may_have_deltas:
                envelope.messages[:] = self._expand_deltas(envelope)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            frame = _encode(frame) if isinstance(frame, tuple) else frame
            logger.error("set aside an undecodable message of %d bytes: %s", len(frame), error)
            self._transport.set_aside(frame)
            return
        if envelope is not None:
            if envelope.last_delta_id is not None:
                self._deltas.handle_ack(envelope.sender, envelope.last_delta_id, self._loop.time())
            self._on_messages(envelope.sender, cast("list[AnyMessage]", envelope.messages))

    def _expand_deltas(self, envelope: Envelope) -> list[AnyMessage]:
        messages: list[AnyMessage] = []
        replies: list[Message] = []
        for message in envelope.messages:
            if isinstance(message, MissingBase):
                if whole := self._deltas.recreate_whole(message):
                    replies.append(whole)
            elif not isinstance(message, MessageDelta):
                messages.append(message)
            elif encoded := self._deltas.expand_delta(envelope.sender, message):
                messages.append(_decode_message(encoded))
            else:
                replies.insert(0, MissingBase(message.id))
        if replies:  # No frame may precede a `MissingBase`, because it would acknowledge the delta.
            self._send_in_groups(envelope.sender, replies)
        return messages

    def _add_fragment(self, fragment: Fragment) -> Envelope | None:
        """Returns the reassembled envelope once all of its fragments have arrived."""
        if not 0 <= fragment.index < fragment.count <= 2 * MAX_MESSAGE_BYTES // FRAGMENT_BYTES:
            raise ValueError(f"fragment {fragment.index} of {fragment.count} is out of range")
        if fragment.id not in self._fragments:
            self._fragments[fragment.id] = {}
            self._loop.call_later(REASSEMBLY_TIMEOUT_S, self._fragments.pop, fragment.id, None)
        received = self._fragments[fragment.id]
        received[fragment.index] = fragment.data
        if len(received) < fragment.count:
            return None
        del self._fragments[fragment.id]
        return _decode_envelope(b"".join(data for _, data in sorted(received.items())))
