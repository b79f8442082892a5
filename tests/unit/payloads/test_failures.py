import asyncio
import dataclasses
import sys
import threading
from decimal import Decimal

import msgspec
import pytest

from perdure import ActivityError, ChildError, Failure, PayloadError, RemoteError
from perdure.shared.payloads.failures import (
    build_activity_error,
    decode_failure,
    encode_failure,
    is_run_failure,
)
from perdure.shared.protocol.value_types import FailureInfo


class Declined(Failure):
    pass


class Overdrawn(Declined):
    def __new__(cls, account, *, shortfall):
        return super().__new__(cls)

    def __init__(self, account, *, shortfall):
        super().__init__(f"{account} is {shortfall} short")
        self.account, self.shortfall = account, shortfall


@dataclasses.dataclass(slots=True)
class Overdue(Failure):
    days: int


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


def raise_and_encode(error):
    try:
        raise error
    except BaseException as raised:
        return msgspec.msgpack.decode(
            msgspec.msgpack.encode(encode_failure(raised)), type=FailureInfo
        )


def test_a_failure_keeps_its_class_message_and_details():
    info = raise_and_encode(Declined("no funds", {"codes": (51,)}))
    error = build_activity_error("charge", info)
    assert (type(error), str(error), error.message) == (Declined, "no funds", "no funds")
    assert error.details == {"codes": (51,)}
    assert not info.retryable


def test_custom_constructors_and_attributes_round_trip():
    error = decode_failure(raise_and_encode(Overdrawn("acme", shortfall=Decimal("1.50"))))
    assert (type(error), str(error)) == (Overdrawn, "acme is 1.50 short")
    assert (error.account, error.shortfall) == ("acme", Decimal("1.50"))
    assert decode_failure(raise_and_encode(Overdue(3))) == Overdue(3)


def test_an_unknown_class_becomes_its_nearest_known_base_and_is_not_imported():
    info = raise_and_encode(Declined("no"))
    info = msgspec.structs.replace(info, lineage=("this.Unknown", *info.lineage))
    assert type(decode_failure(info)) is Declined
    assert "this" not in sys.modules


def test_other_exceptions_reach_the_workflow_as_activity_errors():
    error = ValueError("bad")
    error.__cause__ = KeyError("sku")
    info = raise_and_encode(error)
    activity_error = build_activity_error("charge", info)
    assert info.retryable
    assert "builtins.ValueError" in info.lineage
    assert (type(activity_error), activity_error.type, activity_error.message) == (
        ActivityError,
        "ValueError",
        "bad",
    )
    assert "in raise_and_encode" in activity_error.traceback
    assert (type(activity_error.__cause__.__cause__), activity_error.__cause__.__cause__.type) == (
        RemoteError,
        "KeyError",
    )
    assert type(build_activity_error("charge", raise_and_encode(TimeoutError()))) is ActivityError
    assert not raise_and_encode(PayloadError("too large")).retryable


def test_run_failures_keep_their_classes_in_groups():
    child = ChildError("order-1", "failed")
    child.__cause__ = Declined("no")
    members = [ActivityError("charge", "OSError", "down", "trace"), child, TimeoutError()]
    group = decode_failure(raise_and_encode(ExceptionGroup("several", members)))
    assert type(group) is ExceptionGroup
    assert [(type(member), str(member)) for member in group.exceptions] == [
        (type(member), str(member)) for member in members
    ]
    assert vars(group.exceptions[0]) == vars(members[0])
    assert group.exceptions[1].workflow_id == "order-1"
    assert type(group.exceptions[1].__cause__) is Declined


def test_a_truncated_group_keeps_one_member_of_each_type():
    members = [*(Declined(str(index)) for index in range(100)), OSError("last")]
    info = raise_and_encode(ExceptionGroup("wide", members))
    assert [member.message for member in info.members] == [*map(str, range(30)), "last"]


def test_reraised_failure_keeps_its_original_traceback():
    def raise_in_activity():
        raise Declined("no")

    with pytest.raises(Declined) as first:
        raise_in_activity()
    assert (
        "raise_in_activity"
        in raise_and_encode(decode_failure(encode_failure(first.value))).traceback
    )


def test_only_expected_outcomes_are_run_failures():
    assert is_run_failure(BaseExceptionGroup("", [Declined(), asyncio.CancelledError()]))
    assert not is_run_failure(ExceptionGroup("", [Declined(), KeyError()]))
    assert not is_run_failure(PayloadError())


def test_details_that_cannot_be_stored_become_their_repr():
    error = decode_failure(raise_and_encode(Declined("no \ud800", threading.Lock())))
    assert type(error) is Declined
    assert "lock" in error.details


def build_cause_chain(length):
    error = None
    for _ in range(length):
        error, cause = Declined("x" * 100_000, "y" * 100_000), error
        error.__cause__ = cause
    return error


def build_cause_cycle():
    first, second = ValueError(), ValueError()
    first.__cause__, second.__cause__ = second, first
    return first


def build_deep_group():
    error = ValueError()
    for _ in range(2000):
        error = ExceptionGroup("group", [error])
    return error


@pytest.mark.parametrize(
    "build_error",
    [
        UnprintableError,
        lambda: Declined(UnprintableError(), UnprintableError()),
        lambda: build_cause_chain(200),
        build_cause_cycle,
        build_deep_group,
        lambda: ExceptionGroup("wide", [ValueError(n) for n in range(20_000)]),
    ],
)
def test_encoding_never_raises_and_is_bounded(build_error):
    error = build_error()
    info = raise_and_encode(error)
    assert info.type == type(error).__name__
    assert len(msgspec.msgpack.encode(info)) < 1_000_000
    assert isinstance(decode_failure(info), Exception)
