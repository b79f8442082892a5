import dataclasses
import functools
import json
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import pydantic
import pytest

from perdure import PayloadError
from perdure.shared.payloads.schema import check_arguments
from perdure.shared.payloads.signature import Signature

if TYPE_CHECKING:
    from decimal import Decimal

UNSET = object()


def ship_parcel(
    parcel: Parcel, express: bool = False, note=UNSET, *, due: date | None = None
) -> "Parcel":  # noqa: UP037
    """Its hints name a class that is not defined yet."""


SHIP = Signature("ship", ship_parcel)


@dataclasses.dataclass
class Parcel:
    grams: Annotated[int, pydantic.Field(gt=0)]
    due: date | None = None
    size: Literal["s", "l"] = "s"


def test_arguments_are_one_array_without_defaults():
    payload = SHIP.encode_arguments([], {"express": True, "parcel": Parcel(5)})
    assert json.loads(payload) == [{"grams": 5, "due": None, "size": "s"}, True]
    assert SHIP.decode_arguments(payload) == ((Parcel(5), True), {})
    assert SHIP.decode_result(SHIP.encode_result(Parcel(5))) == Parcel(5)


def test_keyword_arguments_round_trip():
    kwargs = {"note": (1,), "due": date(2027, 1, 5)}
    expected = ((Parcel(5),), kwargs)
    assert SHIP.decode_arguments(SHIP.encode_arguments(*expected)) == expected
    assert (
        SHIP.decode_arguments(Signature.create_untyped("ship").encode_arguments(*expected))
        == expected
    )


def test_variadic_parameters_follow_their_hints():
    def plan_days(first: int, /, *days: date, **named: date): ...

    signature, day = Signature("plan", plan_days), date(2027, 1, 5)
    arguments = ((1, day, day), {"first": day})
    assert signature.decode_arguments(signature.encode_arguments(*arguments)) == arguments
    with pytest.raises(PayloadError, match="argument 3 of plan"):
        signature.encode_arguments((1, day, "soon"))


def test_a_dict_that_looks_like_keywords_stays_an_argument():
    signature = Signature.create_untyped("any")
    arguments = (({"$py": "keywords", "value": {"a": 1}},), {})
    assert signature.decode_arguments(signature.encode_arguments(*arguments)) == arguments


def test_hints_are_found_through_partials_wrappers_and_callable_objects():
    class Courier:
        def __call__(self, parcel: "Parcel"): ...  # noqa: UP037

    wrapped = functools.wraps(ship_parcel)(lambda *args: None)
    for function in (functools.partial(ship_parcel, express=True), wrapped, Courier()):
        assert Signature("f", function).decode_arguments('[{"grams":1}]') == ((Parcel(1),), {})


def test_hint_imported_only_for_type_checking_is_reported():
    def pay_amounts(amounts: list[Decimal]): ...

    with pytest.raises(PayloadError, match=r"argument amounts of pay.*'Decimal' is not defined"):
        Signature("pay", pay_amounts).encode_arguments([[1]])


def test_external_json_is_converted_to_the_hinted_types():
    payload = SHIP.encode_json_arguments([{"grams": 5, "due": "2027-01-05"}])
    assert SHIP.decode_arguments(payload) == ((Parcel(5, date(2027, 1, 5)),), {})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "wrong arguments for ship.*missing a required argument: 'parcel'"),
        ([{"grams": 1}, True, 1, 1], "too many"),
        (["pen"], "argument parcel of ship should be an object; got 'pen'"),
        ([{}], "argument parcel of ship, at grams, is missing"),
        ([{"grams": "heavy"}], "at grams, should be .*integer.*'heavy'"),
        ([{"grams": 0}], "at grams, should be .* than 0"),
        ([{"grams": 1, "due": "soon"}], "at due, should be a .*date.*'soon'"),
        ([{"grams": 1, "size": "xl"}], "at size, should be 's' or 'l'"),
        ([{"grams": 1}, "yes"], "argument express of ship should be .*; got 'yes'"),
    ],
)
def test_invalid_arguments_are_rejected_by_both_the_signature_and_its_schema(values, message):
    with pytest.raises(PayloadError, match=message):
        SHIP.encode_json_arguments(values)
    published = json.loads(json.dumps(SHIP.build_arguments_schema()))
    with pytest.raises(PayloadError, match=message):
        check_arguments("ship", published, json.dumps(values))


def test_schema_accepts_what_the_signature_accepts():
    class Person(pydantic.BaseModel, extra="forbid"):
        name: str = pydantic.Field(alias="fullName")
        tags: Annotated[list[str], pydantic.BeforeValidator(str.split)] = []

    def greet_person(person: Person, parcel: Parcel, *counts: int): ...

    signature = Signature("greet", greet_person)
    for arguments in (
        [{"fullName": "Ada", "tags": "a b"}, {"grams": "5"}, 1, 2],
        [{"name": "Ada"}, Parcel(5, date(2027, 1, 5))],
    ):
        payload = Signature.create_untyped("greet").encode_arguments(arguments)
        check_arguments("greet", signature.build_arguments_schema(), payload)
        assert signature.decode_arguments(payload)[0][1].grams == 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, ((), {})),
        ("", ((), {})),
        ("plain text", (("plain text",), {})),
        ("[not json", (("[not json",), {})),
        ('{"a": 1}', (({"a": 1},), {})),
        ("[1, 2]", ((1, 2), {})),
        ('{"args": [1], "kwargs": {"b": 2}}', ((1,), {"b": 2})),
    ],
)
def test_text_from_an_swf_decider_is_decoded(text, expected):
    assert Signature.create_untyped("any").decode_arguments(text, external=True) == expected


def test_str_parameter_receives_swf_text_unchanged():
    def echo_text(text: str): ...

    for text in ("123", '{"a": 1}', "true", "[1, 2]"):
        assert Signature("echo", echo_text).decode_arguments(text, external=True) == ((text,), {})
    assert Signature("echo", echo_text).decode_arguments('["a"]', external=True) == (("a",), {})
