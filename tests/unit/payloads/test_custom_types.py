from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, NewType
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, field_serializer
from pydantic_core import core_schema

from perdure import PayloadError
from perdure.shared.payloads.codec import decode, encode, get_codec, to_plain
from perdure.shared.payloads.codec.registry import register_type
from perdure.shared.payloads.signature import Signature

PARIS_TIME = datetime(2030, 3, 31, 9, tzinfo=ZoneInfo("Europe/Paris"))
OrderId = NewType("OrderId", str)


class Sku(str):
    pass


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __repr__(self):
        return f"Money({self.cents})"


def parse_money(value):
    return value if isinstance(value, Money) else Money(int(value.removesuffix("c")))


def format_money(value):
    return f"{value.cents}c"


class Price(Money):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.no_info_plain_validator_function(
            lambda value: cls(parse_money(value).cents),
            serialization=core_schema.plain_serializer_function_ser_schema(format_money),
        )


type MoneyField = Annotated[Money, PlainValidator(parse_money), PlainSerializer(format_money)]


@dataclass
class Stock:
    by_order: dict[OrderId, int]
    by_sku: dict[Sku, int]


class Invoice(BaseModel):
    total: MoneyField
    price: Price
    discount: Annotated[Money, PlainValidator(parse_money)]
    due: datetime

    @field_serializer("discount")
    def serialize_discount(self, value):
        return format_money(value)


@dataclass
class Payment:
    amounts: list[MoneyField]
    time: datetime


class Defaults(BaseModel):
    count: int = None
    amount: Decimal = 0
    names: list[str] = ()
    retries: int = 3


class Matrix:
    def __init__(self, data):
        self.data = data

    def __eq__(self, other):
        raise AssertionError("the codec must not compare a registered type")

    def __repr__(self):
        return f"Matrix({self.data!r})"


class Report(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    matrix: Matrix
    total: MoneyField


register_type(Matrix, name="matrix", encode=lambda matrix: matrix.data, decode=Matrix)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Stock({OrderId("a"): 1}, {Sku("b"): 2}), Stock),
        (Invoice(total="1c", price="2c", discount="3c", due=datetime(2030, 1, 1)), Invoice),
        (Invoice(total="1c", price="2c", discount="3c", due=PARIS_TIME), Invoice),
        (Payment([Money(5)], PARIS_TIME), Payment),
        ((Price(5), PARIS_TIME), tuple[Price, datetime]),
        (Defaults(), Defaults),
        ([Defaults(count=1, names=["a"])], list[Defaults]),
        (Matrix(b"\x00\xff"), Matrix),
        ({"a": [Matrix([index]) for index in range(100)]}, Any),
        (Matrix({"$py": 1}), Matrix | None),
        (Report(matrix=Matrix([1]), total="4c"), Report),
    ],
)
def test_a_value_round_trips(value, hint):
    assert repr(decode(encode(value, hint), hint)) == repr(value)


@pytest.mark.parametrize("hint", [Sku, str, Any, Sku | str])
def test_a_str_subclass_keeps_its_type_as_a_key_and_a_value(hint):
    [(key, item)] = decode(encode({Sku("a"): Sku("b")}, dict[hint, hint]), dict[hint, hint]).items()
    assert (type(key), key, type(item), item) == (Sku, "a", Sku, "b")


def test_a_plain_string_becomes_a_subclass_only_if_the_hint_requires_that():
    assert type(get_codec(Sku).validate("a")) is Sku
    assert type(decode(encode("a", Sku | str), Sku | str)) is str


def test_an_attribute_of_a_str_subclass_is_not_lost_silently():
    sku = Sku("a")
    sku.warehouse = 7
    with pytest.raises(PayloadError, match="warehouse"):
        encode(sku, Sku)


def test_only_invalid_defaults_are_omitted():
    assert to_plain(encode(Defaults(), Defaults)) == {"retries": 3}


def test_an_unregistered_name_is_reported():
    payload = encode(Matrix([1])).replace("matrix", "tensor")
    with pytest.raises(PayloadError, match=r"'tensor'.*register_type"):
        decode(payload)


def test_an_error_in_encode_names_the_type_and_the_path():
    matrix = Matrix([1])
    del matrix.data
    with pytest.raises(PayloadError, match=r"\[0\].*'matrix'.*AttributeError"):
        encode([matrix])


@pytest.mark.parametrize(
    ("cls", "name", "message"),
    [(Money, "matrix", "already registered"), (dict, "dict", "built-in"), (Money, "", "name")],
)
def test_an_invalid_registration_is_rejected(cls, name, message):
    with pytest.raises(ValueError, match=message):
        register_type(cls, name=name, encode=str, decode=str)


class Span:
    def __init__(self, start, stop):
        self.bounds = [start, stop]


register_type(Span, name="span", encode=lambda span: span.bounds, decode=lambda data: Span(*data))


def test_plain_json_becomes_a_registered_type_only_if_the_hint_requires_that():
    assert decode("[[1, 2]]", list[Span])[0].bounds == [1, 2]
    assert get_codec(Span | None).validate([1, 2]).bounds == [1, 2]
    assert decode("[1, 2]", Span | list[int]) == [1, 2]
    with pytest.raises(PayloadError, match="parsing it as 'span' raised TypeError"):
        decode("[1]", Span)
    with pytest.raises(PayloadError):
        encode([1, 2], Span)


def test_only_a_caller_by_name_gets_the_data_of_an_unregistered_type():
    payload = '{"$py":"registered","name":"absent","value":[1,2]}'
    assert Signature.create_untyped("run").decode_recorded_result(payload) == [1, 2]
    with pytest.raises(PayloadError, match="register_type"):
        Signature("run", lambda: None).decode_recorded_result(payload)
