"""Sends a large result one chunk at a time, so that other runs' messages do not queue behind it."""

import asyncio
from typing import cast

from msgspec import Raw, msgpack
from msgspec.structs import replace

from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol.decisions import AnyDecision
from perdure.shared.protocol.messages import DecisionChunk, DecisionChunkAck, DecisionTaskResult

CHUNK_BYTES = 1024 * 1024


class ChunkLostError(Exception):
    """The coordinator did not acknowledge a chunk, and will dispatch the task again."""


class ChunkSender:
    def __init__(self, channel: MessageChannel, timeout_s: float) -> None:
        self._channel = channel
        self._timeout_s = timeout_s
        self._acks: dict[int, asyncio.Event] = {}  # by nonce

    async def send_leading_chunks(
        self, address: str, result: DecisionTaskResult
    ) -> DecisionChunk | DecisionTaskResult:
        """Returns the message that completes `result`, which the caller must send."""
        encoded: list[Raw] = []
        index = size_bytes = 0
        for decision in result.decisions:
            if size_bytes >= CHUNK_BYTES:
                await self._send_chunk(address, _build_chunk(result, encoded, index, False))
                encoded, index, size_bytes = [], index + 1, 0
            encoded.append(Raw(msgpack.encode(decision)))
            size_bytes += len(encoded[-1])
        return _build_chunk(result, encoded, index, True) if index else result

    def handle_ack(self, ack: DecisionChunkAck) -> None:
        if event := self._acks.get(ack.nonce):
            event.set()

    async def _send_chunk(self, address: str, chunk: DecisionChunk) -> None:
        nonce = chunk.result.task_token.nonce
        self._acks[nonce] = event = asyncio.Event()
        self._channel.send(address, chunk)
        try:
            await asyncio.wait_for(event.wait(), self._timeout_s)
        except TimeoutError:
            message = f"{address} did not acknowledge a chunk within {self._timeout_s:g} s"
            raise ChunkLostError(message) from None
        finally:
            del self._acks[nonce]


def _build_chunk(
    result: DecisionTaskResult, encoded: list[Raw], index: int, is_last: bool
) -> DecisionChunk:
    decisions = cast("list[AnyDecision]", encoded)
    return DecisionChunk(replace(result, decisions=decisions), index, is_last)
