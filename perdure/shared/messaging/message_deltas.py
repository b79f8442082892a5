"""Sends a task's large message as a delta against the previous one of its workflow.

A result usually becomes the next input, and a conversation repeats the last one. So two peers each
keep a base for each workflow: the latest large message between them, in either direction. They
can disagree, after an eviction, a lost frame or two messages that crossed. The receiver then asks
for the whole message, which the sender keeps until it is acknowledged.
"""

from collections import OrderedDict
from typing import NamedTuple

from perdure.shared.protocol.requests import Message
from perdure.shared.storage.deltas import (
    SharedRange,
    apply_shared_range,
    find_shared_range,
    remove_shared_range,
)

MAX_BASE_BYTES = 32 * 1024 * 1024
MAX_UNACKED_BYTES = 32 * 1024 * 1024  # with more, messages are sent whole
ACK_TIMEOUT_S = 10
MAX_PEER_COUNT = 10_000


class MessageDelta(Message, tag="MessageDelta"):
    """An encoded message without the range that it shares with the base, which it replaces."""

    id: int  # increases with each delta of its sender
    workflow_id: str
    remainder: memoryview
    base_id: int = 0  # negative if the receiver sent the base, and 0 if `remainder` is whole
    shared_range: SharedRange = SharedRange()


class MissingBase(Message, tag="MissingBase"):
    """Requests the whole message of a `MessageDelta`."""

    delta_id: int


class _Base(NamedTuple):
    id: int  # of its delta; negative if the peer sent it
    encoded: bytes


class _UnackedMessage(NamedTuple):
    address: str
    workflow_id: str
    encoded: bytes
    expiry_s: float


class DeltaCodec:
    """The state of one channel."""

    def __init__(self) -> None:
        # By the address of each peer that accepts deltas: the id of its latest one, or 0.
        self.received_ids: dict[str, int] = {}
        # By address and workflow id, least recent first.
        self._bases: OrderedDict[tuple[str, str], _Base] = OrderedDict()
        self._base_bytes = 0
        self._unacked: dict[int, _UnackedMessage] = {}  # by delta id
        self._unacked_bytes = 0
        self._last_id = 0

    def create_delta(
        self, address: str, workflow_id: str, encoded: bytes, now_s: float
    ) -> MessageDelta | None:
        """Returns None if the message should be sent as it is, and leave the base unchanged."""
        base = self._bases.get((address, workflow_id))
        if base and 2 * len(encoded) < len(base.encoded):  # such as one turn of a conversation
            return None
        delta = self._create_whole_delta(address, workflow_id, encoded)
        if base and self._unacked_bytes < MAX_UNACKED_BYTES:
            shared = find_shared_range(base.encoded, encoded, len(encoded) // 16)
            if 4 * shared.length >= len(encoded):
                delta.remainder = memoryview(remove_shared_range(encoded, shared))
                delta.base_id, delta.shared_range = base.id, shared
                expiry_s = now_s + ACK_TIMEOUT_S
                self._unacked[delta.id] = _UnackedMessage(address, workflow_id, encoded, expiry_s)
                self._unacked_bytes += len(encoded)
        return delta

    def expand_delta(self, address: str, delta: MessageDelta) -> bytes | None:
        """Returns the encoded message, or None if its base is missing."""
        base = self._bases.get((address, delta.workflow_id), _Base(0, b""))
        if delta.base_id not in (0, -base.id):
            return None
        self.received_ids[address] = delta.id
        encoded = apply_shared_range(base.encoded, delta.remainder, delta.shared_range)
        self._set_base(address, delta.workflow_id, _Base(-delta.id, encoded))
        return encoded

    def recreate_whole(self, request: MissingBase) -> MessageDelta | None:
        """Returns None if the message has expired. Its role then sends it again, as if lost."""
        message = self._unacked.get(request.delta_id)
        return message and self._create_whole_delta(*message[:3])

    def handle_ack(self, address: str, last_delta_id: int, now_s: float) -> None:
        if address not in self.received_ids:
            if len(self.received_ids) >= MAX_PEER_COUNT:
                self.received_ids.clear()  # Each live peer is added again by its next frame.
            self.received_ids[address] = 0
        for delta_id, message in list(self._unacked.items()) if self._unacked else ():
            is_acked = message.address == address and delta_id <= last_delta_id
            if is_acked or message.expiry_s < now_s:
                self._unacked_bytes -= len(self._unacked.pop(delta_id).encoded)

    def _create_whole_delta(self, address: str, workflow_id: str, encoded: bytes) -> MessageDelta:
        self._last_id += 1
        self._set_base(address, workflow_id, _Base(self._last_id, encoded))
        return MessageDelta(self._last_id, workflow_id, memoryview(encoded))

    def _set_base(self, address: str, workflow_id: str, base: _Base) -> None:
        if replaced := self._bases.pop((address, workflow_id), None):
            self._base_bytes -= len(replaced.encoded)
        self._bases[address, workflow_id] = base
        self._base_bytes += len(base.encoded)
        while self._base_bytes > MAX_BASE_BYTES:
            self._base_bytes -= len(self._bases.popitem(last=False)[1].encoded)
