"""Validation of payloads against a published schema, without the definition."""

import dataclasses
import enum
import json
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import BaseModel, Field

from perdure import PayloadError
from perdure.shared.payloads.codec import encode
from perdure.shared.payloads.schema import check_arguments, check_result
from perdure.shared.payloads.schema_generation import build_schema


class Size(enum.StrEnum):
    SMALL = "small"


class Point(NamedTuple):
    x: int
    y: int


class Item(BaseModel, extra="forbid"):
    count: Annotated[int, Field(gt=0)] = 1
    due: date | None = None


@dataclasses.dataclass
class Node:
    child: Node | None


def check_value(value, hint):
    schema = json.loads(json.dumps(build_schema({"value": hint}, 1, None)))
    check_arguments("run", schema, f"[{encode(value)}]")


def build_nested(wrap, value):
    for _ in range(99):
        value = wrap(value)
    return value


DEEP_DICT = build_nested(lambda item: {1: item}, 0)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (2**70, int),
        (1, float),
        ({"count": "5"}, Item),
        ({"count": 5.0, "due": 1_800_057_600}, Item),
        (Item(due=date(2027, 1, 5)), Item | None),
        ({"x": 1, "y": 2}, Point),
        (Point(1, 2), Point),
        (Size.SMALL, str),
        (Size.SMALL, Size | None),
        (True, Literal[1, "a"]),
        ("any text", Annotated[str, Field(pattern="^a$")]),
        (build_nested(Node, None), Node),
        ([DEEP_DICT], Literal[1, "a"] | list[Any]),
    ],
    ids=lambda argument: repr(argument)[:30],
)
def test_values_that_the_definition_may_accept_pass(value, hint):
    check_value(value, hint)


@pytest.mark.parametrize(
    ("value", "hint", "message"),
    [
        (1.0, int, " should be an integer; got 1.0"),
        (True, int, " should be an integer; got True"),
        ("5", int, " should be an integer; got '5'"),
        ({"01": [1, None]}, dict[str, list[int]], ", at 01[1], should be an integer; got None"),
        ((1,), str, " should be a string; got a tuple"),
        ([date(2027, 1, 5)], list[Item], ", at [0], should be an object; got a date"),
        ({"colour": 1}, Item, ", at colour, is not a known field"),
        ({}, Node, ", at child, is missing"),
        ([{"count": 0}], None | list[Item], ", at [0].count, should be more than 0; got 0"),
        (Item.model_construct(due="soon"), Item, ", at due, should be a date; got 'soon'"),
        (Node(Node(5)), Node, ", at child.child, should be an object; got 5"),
        ("large", Size, " should be 'small'; got 'large'"),
        ([DEEP_DICT], int, " should be an integer; got [{'$py': 'dict', 'pairs': [...]}]"),
    ],
    ids=lambda argument: repr(argument)[:30],
)
def test_error_names_the_argument_path_expected_type_and_value(value, hint, message):
    with pytest.raises(PayloadError) as raised:
        check_value(value, hint)
    assert str(raised.value) == f"argument value of run{message}"


def test_variadic_argument_is_named_by_its_position():
    with pytest.raises(PayloadError, match="argument 3 of run should be an integer"):
        check_arguments("run", build_schema({"name": str}, 1, int), '["a", 1, "b"]')


def test_reference_outside_the_schema_is_not_loaded(tmp_path):
    target = tmp_path / "string.json"
    target.write_text('{"type": "string"}')
    check_result(json.dumps({"prefixItems": [{"$ref": target.as_uri()}]}), "1", "the result")


def test_malformed_keywords_from_json_schema_extra_are_ignored():
    hint = Annotated[int, Field(json_schema_extra={"required": True, "minimum": "5"})]
    check_value(1, hint)
    with pytest.raises(PayloadError, match="should be an integer"):
        check_value([], hint)
