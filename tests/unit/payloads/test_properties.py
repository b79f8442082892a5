"""Round trips of generated values, and decoding of corrupted input, with fixed seeds."""

import asyncio
import contextlib
import dataclasses
from datetime import datetime
from decimal import Decimal
from random import Random
from typing import Any

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perdure import Failure, PayloadError
from perdure.shared.messaging.channel import Fragment, MessageChannel
from perdure.shared.payloads import failures
from perdure.shared.payloads.codec import decode, encode, to_plain
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol import events
from perdure.shared.protocol.messages import AttemptResult, DecisionTask
from perdure.shared.protocol.value_types import ActivitySpec, RunSpec, TaskToken
from perdure.shared.runtime import Runtime

fixed_seed = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)

keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.text(),
    st.sampled_from(["$py", "value", "pairs"]),
    st.binary(),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.floats(allow_nan=False),
    st.datetimes(timezones=st.none() | st.timezones()),
)
values = st.recursive(
    keys,
    lambda children: st.one_of(
        st.lists(children),
        st.lists(children).map(tuple),
        st.dictionaries(keys, children),
        st.frozensets(keys, max_size=1),
    ),
    max_leaves=12,
)


@dataclasses.dataclass
class Record:
    number: float
    price: Decimal
    data: bytes
    at: datetime | None
    index: dict[int, tuple[str, ...]]
    anything: Any


records = st.builds(
    Record,
    price=st.decimals(allow_nan=False, allow_infinity=False),
    at=st.none() | st.datetimes(timezones=st.none() | st.timezones()),
    anything=values,
)


@fixed_seed
@given(values)
def test_any_value_round_trips(value):
    assert repr(decode(encode(value))) == repr(value)


@fixed_seed
@given(records)
def test_any_record_round_trips(record):
    decoded = decode(encode(record, Record), Record)
    assert repr(dataclasses.replace(decoded, at=None)) == repr(dataclasses.replace(record, at=None))
    assert str(decoded.at) == str(record.at)


def generate_corruptions(data, count=1500):
    random = Random(5)
    for _ in range(count):
        corrupted = bytearray(data)
        for _ in range(random.randint(1, 3)):
            index = random.randrange(len(corrupted) + 1)
            replacement = random.choice(
                [b"", random.randbytes(1), data[random.randrange(len(data)) :][:9]]
            )
            corrupted[index : index + random.choice([0, 1, 1, 9, 999])] = replacement
        yield bytes(corrupted)


RECORD = Record(1.5, Decimal(2), b"\xff", datetime(2027, 1, 5), {1: ("a",)}, {(1,): {range(3)}})


@pytest.mark.parametrize("hint", [Record, Any, dict[str, Any]])
def test_corrupt_payloads_decode_or_raise_a_one_line_error(hint):
    messages = []
    for data in generate_corruptions(encode(RECORD, Record if hint is Record else Any).encode()):
        text = data.decode(errors="surrogateescape")
        to_plain(text)
        try:
            decode(text, hint)
        except PayloadError as error:
            messages.append(str(error).encode())
    assert len(messages) > 500
    assert not any(b"\n" in message or len(message) > 1000 for message in messages)


def test_corrupt_arguments_decode_or_are_rejected():
    def save_record(record: Record, *, limit: int = 0): ...

    signature = Signature("save_record", save_record)
    decoded_count = 0
    for data in generate_corruptions(signature.encode_arguments([RECORD], {"limit": 1}).encode()):
        with contextlib.suppress(PayloadError):
            (record,), _ = signature.decode_arguments(data.decode(errors="replace"))
            assert isinstance(record, Record)
            decoded_count += 1
    assert decoded_count


def test_failure_with_corrupt_details_keeps_its_class():
    info = failures.encode_failure(Failure("no", RECORD))
    for data in generate_corruptions(info.details.encode(), 500):
        corrupt_info = msgspec.structs.replace(info, details=data.decode(errors="replace"))
        assert type(failures.decode_failure(corrupt_info)) is Failure


FAILURE = failures.encode_failure(ExceptionGroup("all", [Failure("no", 1)]))
EVENTS = [
    events.ActivityTaskScheduled(5, 1, 4, "a", ActivitySpec("charge", timeout_ms=5), "[1]"),
    events.ActivityTaskFailed(7, 1, 5, 6, FAILURE),
]


@pytest.mark.parametrize("event", EVENTS)
def test_corrupt_events_decode_or_raise_a_decoding_error(event):
    error_count = 0
    for data in generate_corruptions(events.encode_event(event)):
        try:
            assert isinstance(events.decode_event(data), events.Event)
        except msgspec.DecodeError, UnicodeDecodeError:
            error_count += 1
    assert error_count > 500


class LoopbackTransport:
    def __init__(self):
        self.sent_frames, self.dead_letters = [], []

    async def open(self, addresses, receive, reconnected):
        self.receive = receive

    def send(self, address, frame):
        self.sent_frames.append(frame)

    def set_aside(self, frame):
        self.dead_letters.append(frame)


async def test_corrupt_frames_are_dead_lettered_and_the_next_is_delivered(caplog):
    caplog.set_level("CRITICAL", "perdure")
    transport, delivered = LoopbackTransport(), []
    channel = MessageChannel(transport, "worker", Runtime(random=Random(1)))
    await channel.open([], lambda sender, messages: delivered.append(messages), lambda: None)
    task_token = TaskToken("order-1", 5, 9)
    messages = [
        AttemptResult(task_token, "failed", 3, None, FAILURE),
        DecisionTask(task_token, "run", RunSpec("checkout"), 0, 3, 1, EVENTS),
    ]
    channel.send_now("coordinator", messages)
    [frame] = transport.sent_frames
    fragment = msgspec.msgpack.encode(Fragment("whole", 0, 1, frame))
    for data in [
        *generate_corruptions(frame),
        *generate_corruptions(fragment, 300),
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
    ]:
        transport.receive(data)
    await asyncio.sleep(0)
    assert len(transport.dead_letters) > 1000
    transport.receive(frame)
    assert delivered[-1] == messages
