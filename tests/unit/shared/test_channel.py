"""Large messages between two channels. A test delivers, drops or reorders their frames."""

import asyncio
from random import Random

import msgspec
import pytest

from perdure.shared.messaging import message_deltas
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol.messages import AnyMessage, AttemptResult, ResultAck
from perdure.shared.protocol.value_types import TaskToken
from perdure.shared.runtime import Runtime
from perdure.shared.transport.hub import Hub

TEXT = Random(0).randbytes(50_000).hex()


class Peer:
    def __init__(self):
        self.frames, self.received, self.sent_bytes = [], [], 0
        self.channel = MessageChannel(self, "worker", Runtime())

    async def open(self, addresses, receive, reconnected):
        self.receive = receive

    def send(self, address, frame):
        self.frames.append(frame)
        self.sent_bytes += len(frame)

    def send_result(self, text, workflow_id="order"):
        message = AttemptResult(TaskToken(workflow_id, 1, 1), "completed", 0, text)
        self.channel.send_now(self.other.channel.address, [message])

    def handle_messages(self, sender, messages):
        self.received += [message.result for message in messages if type(message) is AttemptResult]


def deliver_frames(*peers):
    while any(peer.frames for peer in peers):
        for peer in peers:
            while peer.frames:
                peer.other.receive(peer.frames.pop(0))


@pytest.fixture
async def peers():
    first, second = Peer(), Peer()
    first.other, second.other = second, first
    for peer in first, second:
        await peer.channel.open([], peer.handle_messages, lambda: None)
        peer.channel.send_now(peer.other.channel.address, [ResultAck([])])
    deliver_frames(first, second)
    return first, second


async def test_a_payload_that_is_passed_back_and_forth_is_sent_once(peers):
    for step in range(10):
        peers[step % 2].send_result(f"{step}{TEXT}{step}")
        deliver_frames(*peers)
    assert peers[1].received == [f"{step}{TEXT}{step}" for step in range(0, 10, 2)]
    assert peers[0].received == [f"{step}{TEXT}{step}" for step in range(1, 10, 2)]
    assert sum(peer.sent_bytes for peer in peers) < 1.1 * len(TEXT)


async def test_a_large_reply_does_not_replace_the_base_of_a_conversation(peers):
    sender, receiver = peers
    conversation = Random(1).randbytes(200_000).hex()
    for turn in range(5):
        sender.send_result(conversation := f"{conversation}{turn}")
        deliver_frames(*peers)
        receiver.send_result(TEXT)
        deliver_frames(*peers)
    assert receiver.received[-1] == conversation
    assert sender.sent_bytes < 1.1 * len(conversation)


async def test_a_lost_base_loses_no_later_message(peers):
    sender, receiver = peers
    for step in range(4):
        sender.send_result(f"{TEXT}{step}")
    del sender.frames[0]
    deliver_frames(*peers)
    assert sorted(receiver.received) == [f"{TEXT}{step}" for step in (1, 2, 3)]


@pytest.mark.parametrize("limit", ["MAX_BASE_BYTES", "MAX_UNACKED_BYTES", "MAX_PEER_COUNT"])
async def test_crossing_messages_arrive_once_within_any_limit(peers, monkeypatch, limit):
    monkeypatch.setattr(message_deltas, limit, 1 if limit == "MAX_PEER_COUNT" else 250_000)
    random, expected = Random(2), {peer: [] for peer in peers}
    for step in range(300):
        peer = random.choice(peers)
        if peer.frames and random.random() < 0.7:
            peer.other.receive(peer.frames.pop(0))
        else:
            peer.send_result(text := f"{step}{TEXT}", random.choice("abc"))
            expected[peer.other].append(text)
    deliver_frames(*peers)
    for peer in peers:
        assert sorted(peer.received) == sorted(expected[peer])


async def test_reordered_and_duplicated_frames_never_change_a_message(peers):
    random, sent = Random(3), set()
    for step in range(600):
        peer = random.choice(peers)
        if peer.frames and random.random() < 0.8:
            peer.other.receive(frame := peer.frames.pop(random.randrange(len(peer.frames))))
            peer.frames += [frame] * (random.random() < 0.2)
        else:
            index = random.randrange(len(TEXT))
            sent.add(text := f"{TEXT[:index]}<{step}>{TEXT[index:]}")
            peer.send_result(text)
    deliver_frames(*peers)
    received = {text for peer in peers for text in peer.received}
    assert received <= sent
    assert len(received) > len(sent) / 3  # An ack can overtake a `MissingBase`.


async def test_an_ack_lets_the_sender_use_deltas_again(peers, monkeypatch):
    monkeypatch.setattr(message_deltas, "MAX_UNACKED_BYTES", 1)
    sender, receiver = peers
    for _ in range(3):
        sender.send_result(TEXT)
    assert [len(frame) > len(TEXT) for frame in sender.frames] == [True, False, True]
    deliver_frames(*peers)
    receiver.send_result("small")
    deliver_frames(*peers)
    sender.send_result(TEXT)
    assert len(sender.frames[0]) < 1_000


async def test_a_process_of_release_0_1_receives_whole_messages():
    class OldEnvelope(msgspec.Struct, tag=1, array_like=True):
        sender: str
        messages: list[AnyMessage]

    peer = Peer()
    peer.other = Peer()
    await peer.channel.open([], peer.handle_messages, lambda: None)
    peer.receive(msgspec.msgpack.encode(OldEnvelope(peer.other.channel.address, [])))
    for _ in range(2):
        peer.send_result(TEXT)
    envelopes = [msgspec.msgpack.decode(frame, type=OldEnvelope) for frame in peer.frames]
    assert [envelope.messages[0].result for envelope in envelopes] == [TEXT, TEXT]


async def test_roles_of_one_process_share_a_payload_but_no_record():
    hub, received = Hub(), asyncio.Queue()
    channel = MessageChannel(hub.connect(), "worker", Runtime())
    await channel.open([], lambda _, messages: received.put_nowait(messages), lambda: None)
    result, ack = AttemptResult(TaskToken("order", 1, 1), "completed", 0, TEXT), ResultAck([1])
    channel.send_now(channel.address, [result, ack])
    ack.nonces.append(2)
    messages = await received.get()
    assert messages == [result, ResultAck([1])]
    assert messages[0] is not result
    assert messages[0].result is TEXT


async def test_a_relay_to_another_process_receives_bytes():
    hub, frames = Hub(), asyncio.Queue()
    hub.connect().subscribe(["client-1"], frames.put_nowait)
    channel = MessageChannel(hub.connect(), "worker", Runtime())
    await channel.open([], lambda *_: None, lambda: None)
    channel.send_now("client-1", [ResultAck([1])])
    assert type(await frames.get()) is bytes
