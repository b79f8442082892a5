"""The contract tests that every `Transport` implementation must pass."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from random import Random
from typing import Protocol

import pytest
import pytest_asyncio

from perdure.shared.transport import MAX_FRAME_BYTES, Transport

TIMEOUT_S = 60


class Peer:
    """Wraps a transport, and records the frames and reconnections that it reports."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.send = transport.send
        self.frames: asyncio.Queue[bytes] = asyncio.Queue()
        self.reconnected = asyncio.Event()

    async def open(self, *addresses: str) -> None:
        await self.transport.open(addresses, self.frames.put_nowait, self.reconnected.set)

    async def receive(self) -> bytes:
        return await asyncio.wait_for(self.frames.get(), TIMEOUT_S)

    async def wait_for_reconnect(self) -> None:
        await asyncio.wait_for(self.reconnected.wait(), TIMEOUT_S)
        self.reconnected.clear()


class PeerFactory(Protocol):
    async def __call__(self, *addresses: str, namespace: str = "") -> Peer: ...


@pytest.mark.asyncio
class TransportContract:
    """Subclass it as `Test...`, with a `new_transport` fixture.

    That fixture returns a function that takes a namespace and returns a new, unopened transport.
    """

    @pytest_asyncio.fixture
    async def open_peer(
        self, new_transport: Callable[[str], Transport]
    ) -> AsyncIterator[PeerFactory]:
        prefix = f"contract-{uuid.uuid4().hex[:12]}"
        async with contextlib.AsyncExitStack() as cleanup:

            async def open_peer(*addresses: str, namespace: str = "") -> Peer:
                peer = Peer(new_transport(prefix + namespace))
                await peer.open(*addresses)
                cleanup.push_async_callback(peer.transport.close)
                return peer

            yield open_peer

    async def test_a_frame_reaches_only_its_address(self, open_peer: PeerFactory) -> None:
        long_address = "a-" + "9" * 98
        sender, first, second = [await open_peer(name) for name in ("sender", "a", long_address)]
        sender.send("unused", b"unrouted")
        sender.send("a", b"for the first")
        sender.send(long_address, b"for the second")
        assert await first.receive() == b"for the first"
        assert await second.receive() == b"for the second"
        assert sender.frames.empty() and first.frames.empty()
        assert not sender.reconnected.is_set()

    async def test_a_topic_reaches_listeners_and_the_sender(self, open_peer: PeerFactory) -> None:
        peers = [await open_peer(name, "all") for name in ("a", "b", "c")]
        peers[0].send("all", b"broadcast")
        assert peers[0].frames.empty(), "receive was called from inside send"
        assert [await peer.receive() for peer in peers] == [b"broadcast"] * 3

    async def test_frames_of_any_valid_size_arrive_intact(self, open_peer: PeerFactory) -> None:
        sender, receiver = await open_peer("sender"), await open_peer("receiver")
        for size in 0, 1, 255, 4_096, 131_064, 131_065, MAX_FRAME_BYTES:
            frame = Random(size).randbytes(size)
            sender.send("receiver", frame)
            received = await receiver.receive()
            assert type(received) is bytes
            assert len(received) == size
            assert received == frame

    async def test_a_burst_loses_no_frame_without_faults(self, open_peer: PeerFactory) -> None:
        sender, receiver = await open_peer("sender"), await open_peer("receiver")
        frames = [b"%d" % number * (number % 50 + 1) for number in range(2_000)]
        frames += [bytes([number]) * MAX_FRAME_BYTES for number in range(3)]
        for frame in frames:
            sender.send("receiver", frame)
        assert {await receiver.receive() for _ in frames} == set(frames)

    async def test_namespaces_are_isolated(self, open_peer: PeerFactory) -> None:
        names = ["", ".a", ":a", "_a", "{é}*#", "{è}*#", "雪" * 200]
        peers = [await open_peer("same", "all", namespace=name) for name in names]
        for payload in b"first", b"second":
            for name, peer in zip(names, peers, strict=True):
                peer.send("all", payload + name.encode())
            for name, peer in zip(names, peers, strict=True):
                assert await peer.receive() == payload + name.encode()

    async def test_close_flushes_buffered_frames(self, open_peer: PeerFactory) -> None:
        sender, receiver = await open_peer("sender"), await open_peer("receiver")
        sender.send("receiver", b"last")
        await sender.transport.close()
        assert await receiver.receive() == b"last"

    async def test_a_closed_transport_ignores_all_frames(self, open_peer: PeerFactory) -> None:
        closed, other = await open_peer("closed", "all"), await open_peer("other", "all")
        await closed.transport.close()
        closed.send("unused", b"ignored")
        closed.transport.set_aside(b"ignored")
        other.send("all", b"after")
        assert await other.receive() == b"after"
        assert closed.frames.empty()
        assert not closed.reconnected.is_set()

    async def test_a_frame_set_aside_is_not_delivered(self, open_peer: PeerFactory) -> None:
        peer = await open_peer("peer")
        peer.transport.set_aside(b"undecodable")
        peer.send("peer", b"valid")
        assert await peer.receive() == b"valid"
