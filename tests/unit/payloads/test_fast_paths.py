"""A fast path must give the same text, value or error as the general path."""

import enum
import math
from collections import OrderedDict
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Literal
from unittest import mock
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer

from perdure import PayloadError
from perdure.shared.payloads import codec
from perdure.shared.payloads.codec.exact_schemas import ExactSchema
from perdure.shared.payloads.codec.hints import create_type_adapter
from perdure.shared.payloads.codec.plain_values import is_plain_value, list_types_by_depth
from perdure.shared.payloads.signature import Signature


class Color(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Line(BaseModel):
    name: str = "pen"
    count: int = 1
    weight: float | None = None
    price: Decimal = Decimal(1)


class SubLine(Line):
    pass


class Order(BaseModel, extra="forbid", validate_by_name=True):
    id: UUID = Field(UUID(int=1), alias="orderId")
    placed: datetime | None = None
    due: date = date(2030, 1, 1)
    lines: list[Line] = []
    lines_by_name: dict[str, Line] = {}
    color: Color = Color.RED
    level: Level = Level.LOW
    state: Literal["open", "paid"] = "open"
    is_gift: bool = False


class Bounded(BaseModel):
    count: int = Field(gt=0)


class Stripped(BaseModel, str_strip_whitespace=True):
    name: str


class Excluded(BaseModel):
    name: str = Field("", exclude=True)


class Swapped(BaseModel):
    first: int = Field(alias="second")
    second: int = Field(alias="first")


class Private(BaseModel):
    _cache: int = 0


class Tree(BaseModel):
    children: list[Tree]


UNUSUAL_VALUES = [
    *((), (1,), {1}, b"a", Color.RED, Level.LOW, OrderedDict(a=1), Decimal("NaN"), Decimal("1E+3")),
    *({1: 2}, {Color.RED: 1}, {"$py": 1}, "$py", "\ud800", math.nan, math.inf, -0.0, 1e308, 2**64),
    *(-(10**4299), True, 1, None, "red", SubLine(), date(1, 1, 1), datetime.max),
    datetime(2030, 1, 1, fold=1),
    datetime(2030, 1, 1, tzinfo=ZoneInfo("UTC")),
    datetime(2030, 1, 1, tzinfo=timezone(timedelta(seconds=61))),
]
PLAIN_HINTS = [
    *(Any, dict, list, dict[str, Any], list[int], list[float], list[dict[str, str | None]]),
    *(list[str] | dict[str, int] | None, dict[str, list[Any]] | int, list[list[bool]]),
]
unusual_values = st.sampled_from(UNUSUAL_VALUES)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
json_values = st.recursive(
    scalars | unusual_values,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text(max_size=1), items),
    max_leaves=6,
)
lines = st.builds(
    Line, name=st.text(), count=st.integers(), weight=st.none() | st.floats(), price=st.just("2.50")
) | st.builds(Line, price=st.decimals(allow_nan=False, allow_infinity=False))
orders = st.builds(
    Order,
    id=st.uuids(),
    placed=st.datetimes(timezones=st.sampled_from([None, UTC])),
    due=st.dates(),
    lines=st.lists(lines, max_size=3),
    lines_by_name=st.dictionaries(st.text(max_size=3), lines, max_size=2),
)


def try_encode(value, hint):
    try:
        return codec.encode(value, hint)
    except PayloadError as error:
        return "error", str(error)


def assert_same_as_general_path(value, hint):
    with (
        mock.patch.object(codec, "is_plain_value", return_value=False),
        mock.patch.object(ExactSchema, "match_value", return_value=None),
    ):
        expected = try_encode(value, hint)
    assert try_encode(value, hint) == expected


def match_exact_schema(value, hint):
    return ExactSchema(dict(create_type_adapter(hint).core_schema)).match_value(value)


@given(json_values, st.sampled_from(PLAIN_HINTS), st.sampled_from([0, 40]))
@settings(max_examples=400)
def test_plain_values(value, hint, row_count):
    assert_same_as_general_path([value] * row_count or value, hint)


@pytest.mark.parametrize("value", UNUSUAL_VALUES, ids=lambda value: type(value).__name__)
def test_one_unusual_value_among_rows(value):
    rows = [{"id": index, "red": "a", "score": 0.5, "tags": ["a"]} for index in range(40)]
    assert is_plain_value(rows, list_types_by_depth(list[dict[str, Any]]))
    for key in rows[0]:
        assert_same_as_general_path([*rows, rows[0] | {key: value}], list[dict[str, Any]])
        assert_same_as_general_path([row | {key: value} for row in rows], list[dict[str, Any]])


def test_a_key_that_equals_a_plain_key_keeps_its_type():
    assert_same_as_general_path([{"red": 1}] * 40 + [{Color.RED: 1}], Any)
    assert not is_plain_value([{"red": 1}] * 40 + [{Color.RED: 1}], [])


def test_the_attributes_of_an_instance_are_inspected():
    class Record:
        def __init__(self):
            self.pair = (1, 2)

    assert codec.decode(codec.encode(vars(Record()))) == {"pair": (1, 2)}


@pytest.mark.parametrize(
    ("item", "hint"),
    [
        ("x" * 10**6, list[str]),
        ({"x" * 10**6: 1}, Any),
        ([[0] * 1_000] * 1_000, Any),
        (Line(name="x" * 10**6), list[Line]),
    ],
    ids=["string", "key", "list", "model"],
)
def test_a_shared_item_counts_for_each_reference(item, hint):
    with pytest.raises(PayloadError, match="large"):
        codec.encode([item] * 1_000, hint)


@given(orders)
def test_models(order):
    assert_same_as_general_path(order, Order)


@pytest.mark.parametrize("value", UNUSUAL_VALUES, ids=lambda value: type(value).__name__)
def test_one_unusual_value_in_a_model(value):
    order = Order(placed="2030-01-01T00:00:00Z", lines=[Line()], lines_by_name={"a": Line()})
    assert match_exact_schema(order, Order)
    for name in [*Order.model_fields, "undeclared"]:
        assert_same_as_general_path(order.model_copy(update={name: value}), Order)
    for name in Line.model_fields:
        assert_same_as_general_path(Order(lines=[Line().model_copy(update={name: value})]), Order)
    assert_same_as_general_path([value], list[Line])


def test_a_constraint_is_checked_after_an_assignment():
    bounded = Bounded(count=1)
    assert match_exact_schema(bounded, Bounded)
    bounded.count = 0
    assert_same_as_general_path(bounded, Bounded)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Stripped(name="a"), Stripped),
        (Excluded(name="a"), Excluded),
        (Swapped(first=1, second=2), Swapped),
        (Private(), Private),
        (Tree(children=[]), Tree),
        (1, Annotated[int, AfterValidator(abs)]),
        (1, Annotated[int, PlainSerializer(str)]),
    ],
)
def test_a_schema_that_can_change_a_value_is_never_exact(value, hint):
    assert match_exact_schema(value, hint) is None


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ('["a"]', (("a",), {})),
        ('["a",2]', (("a", 2.0), {})),
        ('["a",2.5,null]', (("a", 2.5, None), {})),
        ('["a",2.5,[1],4,5]', (("a", 2.5, [1], 4, 5), {})),
        ('["a",{"$py":"keywords","value":{"flag":true}}]', (("a",), {"flag": True})),
    ],
)
def test_plain_arguments_are_decoded_as_they_were_passed(payload, expected):
    def function(name: str, ratio: float = 1, data=(), *rest: int, flag: bool = False): ...

    assert repr(Signature("function", function).decode_arguments(payload)) == repr(expected)
