import dataclasses
import enum
import ipaddress
import json
import math
import os
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr

from perdure import PayloadError
from perdure.shared.payloads.codec import decode, encode, get_codec, parse_json, to_plain

PARIS = ZoneInfo("Europe/Paris")


class Colour(enum.Enum):
    RED = 1


class Size(enum.StrEnum):
    BIG = "big"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Decimal


class Row(TypedDict):
    at: datetime
    cells: tuple[int, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    sku: str
    price: Decimal


@dataclasses.dataclass
class Order:
    lines: list[Line]
    placed: datetime
    labels: set[str] = dataclasses.field(default_factory=set)
    extra: Any = None


@dataclasses.dataclass
class Box[T]:
    item: T


class Customer(BaseModel):
    name: str = Field(alias="fullName")
    notes: dict[str, Any] = {}
    score: float = 0.0


class Vip(Customer):
    level: int = 1


class Strict(BaseModel, strict=True, extra="allow"):
    at: datetime
    site: pydantic.HttpUrl | None = None


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Login(BaseModel):
    password: SecretStr


class Private(BaseModel):
    _token: str = ""


type Tree = dict[str, Tree] | tuple[int, ...]
Sku = NewType("Sku", str)

ORDER = Order([Line("pen", Decimal("1.50"))], datetime(2027, 1, 5, 9, tzinfo=UTC))
VALUES = [
    (None, None),
    (True, bool),
    (-0.0, float),
    (math.nan, float),
    ([math.inf, -math.inf], list[float]),
    (2**200, int),
    ('quote " \0 \u2028 🎉 "$py"', str),
    (b"\xff\x00", bytes),
    (b"text", bytes),
    (bytearray(b"\xff"), bytearray),
    (1 + 2j, complex),
    (Decimal("1.10"), Decimal),
    (Decimal("1E+3"), Decimal),
    (Line("a", Decimal("NaN")), Line),
    (Box(range(3)), Box[range]),
    (Strict(at=datetime(2027, 1, 5), site="https://example.com/a"), Strict),
    (Fraction(1, 3), Fraction),
    (UUID(int=7), UUID),
    (date(2027, 1, 5), date),
    (time(1, 2, 3, 4), time),
    (datetime(2027, 1, 5, 1, 2, 3, 4), datetime),
    (datetime(2027, 7, 1, tzinfo=PARIS), datetime),
    (datetime(2027, 10, 31, 2, 30, tzinfo=PARIS, fold=1), datetime),
    (datetime(2027, 3, 28, 2, 30, tzinfo=PARIS), datetime),
    (datetime(2027, 1, 5, tzinfo=timezone(timedelta(hours=1), "CET")), datetime),
    (timedelta.max, timedelta),
    (timedelta(days=-1, microseconds=1), timedelta),
    (PARIS, ZoneInfo),
    (Path("/tmp/a b"), Path),
    (PureWindowsPath("C:/a"), PureWindowsPath),
    (ipaddress.ip_address("192.0.2.1"), ipaddress.IPv4Address),
    (range(1, 9, 2), range),
    ((1, ("a", [2])), tuple[int, tuple[str, list[int]]]),
    ((1, (2,)), tuple),
    ((1, 2), Sequence[int]),
    ([1, 2], Iterable[int]),
    ({3, 1, 2}, set[int]),
    (frozenset({(1, 2)}), frozenset[tuple[int, int]]),
    (deque([1], maxlen=3), deque[int]),
    ({1: "a"}, dict[int, str]),
    ({1: "a", "1": "b", None: "c"}, dict),
    ({(1, 2): date(2027, 1, 5)}, dict[tuple[int, int], date]),
    ({frozenset({1}): 1}, dict[frozenset[int], int]),
    ({Line("a", Decimal(1)): 1}, dict[Line, int]),
    ({Colour.RED: 1}, Mapping[Colour, int]),
    ({"$py": "tuple", "value": [1]}, dict[str, Any]),
    (Counter("aab"), dict[str, int]),
    (OrderedDict(b=1, a=2), OrderedDict[str, int]),
    (defaultdict(list, a=[1]), dict[str, list[int]]),
    (Colour.RED, Colour),
    (Size.BIG, str),
    (Access.READ | Access.WRITE, Access),
    ("a", Literal["a", "b"]),
    (Sku("a"), Sku),
    (date(2027, 1, 5), str | date),
    ("2027-01-05", date | str),
    (Point(1, Decimal(2)), Point),
    ({"at": datetime(2027, 1, 5, tzinfo=PARIS), "cells": (1,)}, Row),
    ({"a": {"b": (1,)}}, Tree),
    (Box(Decimal(1)), Box[Decimal]),
    (Box((1, 2)), Box),
    (Order([], datetime(2027, 1, 5, tzinfo=PARIS), {"a"}, (Line("a", Decimal(1)),)), Order),
    (Customer(fullName="Ada", notes={"seen": (date(2027, 1, 5),)}, score=math.inf), Customer),
    (Strict(at=datetime(2027, 1, 5, tzinfo=PARIS), more=(1,)), Strict),
    (pydantic.RootModel[set[int]]({1}), pydantic.RootModel[set[int]]),
    (Vip(fullName="Ada", level=3), Vip | Customer),
]


@pytest.mark.parametrize(("value", "hint"), VALUES, ids=lambda argument: repr(argument)[:30])
def test_values_round_trip_with_and_without_a_hint(value, hint):
    for applied_hint in (hint, Any):
        payload = encode(value, applied_hint)
        json.loads(payload, parse_constant=pytest.fail)
        decoded = decode(payload, applied_hint)
        assert type(decoded) is type(value)
        assert repr(decoded) == repr(value)


def test_receiver_hint_applies_to_a_payload_encoded_without_it():
    assert decode(encode(ORDER), Order) == ORDER
    assert decode(encode({"sku": "a", "price": "2"}), Line) == Line("a", Decimal(2))


def test_hinted_values_have_no_tags():
    assert json.loads(encode(ORDER, Order)) == {
        "lines": [{"sku": "pen", "price": "1.50"}],
        "placed": "2027-01-05T09:00:00+00:00",
        "labels": [],
        "extra": None,
    }
    assert decode(encode(ORDER, Order), Order) == ORDER


def test_pydantic_only_type_round_trips_with_a_tagged_field():
    value = Strict(at=datetime(2027, 1, 5, tzinfo=PARIS), site="https://example.com/a")
    assert decode(encode(value, Strict), Strict) == value


def test_a_generic_model_matches_its_hint_with_or_without_parameters():
    class Page[T](BaseModel):
        items: list[T]

    assert decode(encode(Page(items=[1]), Page[int]), Page[int]) == Page(items=[1])
    assert decode(encode(Page[int](items=[1]), Page), Page) == Page(items=[1])


def test_integer_too_long_for_decimal_round_trips():
    assert decode(encode(-(10**5000), int), int) == -(10**5000)


def test_int_is_accepted_for_a_float_hint_unless_it_would_be_rounded():
    assert repr(decode(encode(5, float), float)) == "5.0"
    with pytest.raises(PayloadError):
        encode(2**53 + 1, float)


def build_model_with_private_attribute():
    model = Private()
    model._token = "abc"
    return model


@pytest.mark.parametrize(
    ("value", "hint", "message"),
    [
        ([Vip(fullName="Ada")], list[Customer], r"at \[0\], is Vip.* base class Customer"),
        (Login(password="hunter2"), Login, r"at password, is a SecretStr"),
        (Login(password="hunter2"), Any, r"at password, is a SecretStr"),
        (SecretStr("hunter2"), Any, "is a SecretStr"),
        (Dog(name="Rex"), Cat | Dog, "Dog.*would come back as Cat"),
        (build_model_with_private_attribute(), Private, "_token"),
        ("5", int, "should be a valid integer; got '5'"),
        (True, int, "True"),
        (None, str, "should be a valid string; got None"),
        ((1, 2), list[int], r"tuple \(1, 2\), which would come back as list"),
        ({"sku": "a", "price": "1"}, Line, "would come back as Line"),
        (Line("a", 1.5), Line, r"at price, is the float 1.5"),
        (0, Annotated[int, Field(gt=0)], "greater than 0"),
        ({"a": [1, object()]}, Any, r"at \['a'\]\[1\], is <object"),
        (defaultdict(lambda: 1), Any, r"pass dict\(value\)"),
        ({"a": ["\ud800"]}, dict[str, list[str]], r"\['a'\]\[0\].*lone surrogate"),
        (Line("\udfff", Decimal(1)), Line, "at sku.*lone surrogate"),
    ],
)
def test_values_that_would_not_round_trip_are_rejected(value, hint, message):
    with pytest.raises(PayloadError, match=message) as raised:
        encode(value, hint, "the input")
    text = str(raised.value)
    assert text.startswith("the input")
    assert "\n" not in text
    assert "hunter2" not in text
    text.encode()


def build_nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "wrap", [lambda item: [item], lambda item: {1: item}, lambda item: (item,), Box]
)
def test_nesting_is_allowed_up_to_the_limit(wrap):
    assert decode(encode(build_nested(100, wrap))) == build_nested(100, wrap)
    with pytest.raises(PayloadError, match="nested more than 100"):
        encode(build_nested(101, wrap))


def test_cyclic_and_exponentially_large_values_are_rejected():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(PayloadError, match="contains itself"):
        encode(cycle)
    with pytest.raises(PayloadError, match="larger than"):
        encode(build_nested(90, lambda value: [value, value]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 101 + "]" * 101, "nested"),
        ("[" * 200_000, "nested"),
        ('{"a": 1,}', "not valid JSON"),
        ('"\\ud800"', "not valid JSON"),
        ("NaN", "not valid JSON"),
    ],
    ids=range(5),
)
def test_malformed_external_json_is_rejected(text, message):
    with pytest.raises(PayloadError, match=message):
        parse_json(text)


def test_external_json_cannot_name_a_class():
    data = json.loads(encode(ORDER))
    assert decode(encode(get_codec(Any).validate(data))) == data


def test_stored_class_name_imports_nothing_and_creates_only_data_classes():
    def build_payload(name):
        return json.dumps({"$py": "object", "class": name, "value": {"args": "true"}})

    assert decode(build_payload("this:Zen")) == {"args": "true"}
    assert "this" not in sys.modules
    with pytest.raises(PayloadError, match="class Popen, which has __del__"):
        decode(build_payload("subprocess:Popen"))
    with pytest.raises(PayloadError, match="class JSONDecoder, which is not a dataclass"):
        decode(build_payload("json:JSONDecoder"))


def test_to_plain_strips_tags():
    value = {"order": Box({(1, 2): Size.BIG}), "at": datetime(2027, 1, 5, tzinfo=PARIS)}
    assert to_plain(encode(value)) == {
        "order": {"item": {"[1,2]": "big"}},
        "at": "2027-01-05T00:00:00+01:00",
    }
    assert to_plain("any text") == "any text"


def run_in_subprocess(code, **env):
    command = [sys.executable, "-c", f"from perdure.shared.payloads.codec import *\n{code}"]
    return subprocess.check_output(command, text=True, env=os.environ | env).strip()


def test_set_order_does_not_depend_on_the_hash_seed():
    code = "print(encode([set('fedcba')], list[set[str]]), encode(frozenset('cba')))"
    expected = '[["a","b","c","d","e","f"]] {"$py":"frozenset","value":["a","b","c"]}'
    assert {run_in_subprocess(code, PYTHONHASHSEED=seed) for seed in "12"} == {expected}


def test_plain_values_do_not_import_pydantic():
    code = (
        "import sys; hint = dict[str, list[int | None]]\n"
        "decode(encode({'a': [1]}, hint), hint), decode(encode((1, {2})))\n"
        "print('pydantic' in sys.modules)"
    )
    assert run_in_subprocess(code) == "False"


@dataclasses.dataclass
class Basket:
    owner: str

    def __post_init__(self):
        self.total, self.token = 0, object()


def test_attribute_that_post_init_would_reset_is_rejected():
    basket = Basket("ada")
    assert decode(encode(basket, Basket), Basket).total == 0
    basket.total = 9
    with pytest.raises(PayloadError, match="at total, is 9, which would come back as 0"):
        encode(basket, Basket)
