"""Traversing a long collection by columns must give the same results as item by item."""

import dataclasses
import math
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from perdure import PayloadError
from perdure.shared.payloads.codec import decode, encode
from perdure.shared.payloads.codec.compare import check_round_trip
from perdure.shared.payloads.codec.errors import RoundTripError
from perdure.shared.protocol.limits import MAX_PAYLOAD_DEPTH

ROW_COUNT = 100
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@dataclasses.dataclass
class Cell:
    value: Any


class Model(BaseModel, extra="allow"):
    value: Any
    _private: int


def set_attributes(record, **attributes):
    for name, value in attributes.items():
        setattr(record, name, value)
    return record


def build_rows(last_cell):
    return [{"cells": [n, f"{n}", n / 2]} for n in range(ROW_COUNT)] + [{"cells": [last_cell]}]


@pytest.mark.parametrize(
    "non_json_value",
    [(1,), {1: 2}, {"$py": "x"}, {3, 4}, math.inf, b"\xff", NOON, Cell((1,)), Model(value=1, x=2)],
    ids=repr,
)
def test_one_non_json_value_in_a_long_list_round_trips(non_json_value):
    for value in (
        build_rows(non_json_value),
        {"at": NOON, "plain": build_rows(1), "non_json_value": build_rows(non_json_value)},
    ):
        assert repr(decode(encode(value))) == repr(value)


@pytest.mark.parametrize(
    ("original", "decoded"),
    [
        (1, True),
        (0.0, -0.0),
        ([1], (1,)),
        ([[1], []], [[], [1]]),
        ({"a": 1, "b": 2}, {"b": 1, "a": 2}),
        ({1: 0}, {True: 0}),
        ({1}, {True}),
        (Decimal("1.0"), Decimal("1.00")),
        (NOON, NOON.replace(tzinfo=ZoneInfo("Europe/London"))),
        (Cell(1), Cell(True)),
        (set_attributes(Cell(1), other=2), Cell(1)),
        (Model(value=1, other=2), Model(value=1)),
        (set_attributes(Model(value=1), _private=2), Model(value=1)),
    ],
    ids=repr,
)
def test_one_difference_in_a_long_list_is_reported_with_its_path(original, decoded):
    check_round_trip(build_rows(original), build_rows(original))
    with pytest.raises(RoundTripError) as raised:
        check_round_trip(build_rows(original), build_rows(decoded))
    assert raised.value.path[:3] == (f"[{ROW_COUNT}]", "['cells']", "[0]")


def test_lone_surrogate_in_a_long_list_is_reported_with_its_path():
    with pytest.raises(PayloadError, match=rf"at \[{ROW_COUNT}\].*lone surrogate"):
        encode(build_rows("\ud800"))


def test_nesting_limit_applies_in_long_lists():
    def build_nested(depth):
        return [build_nested(depth - 1)] if depth else 0

    encode([build_nested(MAX_PAYLOAD_DEPTH - 1) for _ in range(ROW_COUNT)])
    with pytest.raises(PayloadError, match="nested more than"):
        encode([build_nested(MAX_PAYLOAD_DEPTH) for _ in range(ROW_COUNT)])


def test_shared_references_are_rejected_without_being_expanded():
    level = [[n] for n in range(ROW_COUNT)]
    for _ in range(20):
        level = [list(level) for _ in range(ROW_COUNT)]
    with pytest.raises(PayloadError, match="larger than"):
        encode(level)
