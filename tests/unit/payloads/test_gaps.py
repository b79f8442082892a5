"""A receiver reports each field of a payload that its classes lack."""

import dataclasses
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from perdure import PayloadError
from perdure.shared.payloads.codec import encode
from perdure.shared.payloads.signature import Signature, describe_classes
from perdure.shared.protocol.builds import Gap


def create_signature(hint):
    def charge(value): ...

    charge.__annotations__ = {"value": hint, "return": hint}
    return Signature("charge", charge)


def decode_with_gaps(hint, data):
    gaps = []
    value = create_signature(hint).decode_result(json.dumps(data), gaps=gaps)
    return value, [(gap.class_name.removeprefix("test_gaps."), gap.name) for gap in gaps]


class Model(BaseModel):
    cents: int


class Forbidding(BaseModel, extra="forbid"):
    cents: int


class Allowing(BaseModel, extra="allow"):
    cents: int


class Strict(BaseModel, strict=True):
    cents: int
    paid: datetime | None = None


class CustomInit(BaseModel):
    cents: int

    def __init__(self, **data):
        super().__init__(**data)


@dataclasses.dataclass
class Data:
    cents: int


@dataclasses.dataclass(slots=True)
class Slotted:
    cents: int


@pydantic.dataclasses.dataclass(config={"extra": "forbid"})
class ForbiddingData:
    cents: int


class Typed(TypedDict):
    cents: int


class Pair(NamedTuple):
    cents: int


class Page[T](BaseModel):
    cents: T


@pytest.mark.parametrize(
    "cls", [Model, Forbidding, Strict, CustomInit, Data, Slotted, ForbiddingData, Typed, Page[int]]
)
def test_unknown_field_is_dropped_and_reported(cls):
    signature, gaps = create_signature(cls), []
    arguments = signature.decode_arguments('[{"cents":5,"currency":"JPY"}]', gaps=gaps)
    assert arguments == ((cls(cents=5),), {})
    [gap] = gaps
    name = f"test_gaps.{cls.__name__.removesuffix('[int]')}"
    is_forbidden = cls in (Forbidding, ForbiddingData)
    assert gap == Gap("field", "charge", "currency", name, gap.value_digest, is_forbidden)
    assert gap.value_digest
    assert signature.build_manifest().classes[name]["cents"] == ""
    assert decode_with_gaps(cls, {"cents": 5}) == (cls(cents=5), [])


def test_forbidden_field_raises_without_gaps():
    with pytest.raises(PayloadError, match="at currency"):
        create_signature(Forbidding).decode_result('{"cents":5,"currency":"JPY"}')


def test_strict_field_keeps_its_json_form():
    value, gaps = decode_with_gaps(Strict, {"cents": 5, "paid": "2030-01-01T00:00:00Z", "new": 1})
    assert (value.paid, gaps) == (datetime(2030, 1, 1, tzinfo=UTC), [("Strict", "new")])


def test_nested_fields_are_reported_once_per_class():
    class Tree(BaseModel):
        leaves: dict[str, list[Data | None]]
        child: Tree | None = None

    leaves = {"a": [{"cents": 1, "same": 1, "varied": 1}, {"cents": 2, "same": 1, "varied": 2}]}
    payload, gaps = json.dumps({"leaves": {}, "child": {"leaves": leaves, "depth": 1}}), []
    create_signature(Tree).decode_result(payload, gaps=gaps)
    actual = [(gap.name, bool(gap.value_digest)) for gap in gaps]
    assert actual == [("depth", True), ("same", True), ("varied", False)]


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: str


class Transfer(BaseModel):
    kind: Literal["transfer"] = "transfer"
    iban: str


class Refund(Model):
    reason: str


@pytest.mark.parametrize(
    ("hint", "data", "expected_class"),
    [
        (Card | Transfer, {"kind": "transfer", "iban": "x"}, Transfer),
        (
            Annotated[Card | Transfer, Field(discriminator="kind")],
            {"kind": "card", "number": "1"},
            Card,
        ),
        (Model | Refund, {"cents": 1, "reason": "x"}, Refund),
        (Refund | Model, {"cents": 1}, Model),
        (int | Forbidding, {"cents": 1}, Forbidding),
    ],
)
def test_only_the_selected_union_member_is_reported(hint, data, expected_class):
    assert decode_with_gaps(hint, data) == (expected_class(**data), [])
    expected = expected_class(**data), [(expected_class.__name__, "new")]
    assert decode_with_gaps(hint, data | {"new": 1}) == expected


@pytest.mark.parametrize(
    "hint", [list[Model | dict[str, Any]], list[pydantic.OnErrorOmit[Model]], list[Allowing]]
)
def test_gaps_do_not_change_the_value(hint):
    data = [{"cents": 1, "new": 1}]
    expected = create_signature(hint).decode_result(json.dumps(data))
    value, gaps = decode_with_gaps(hint, data)
    assert value == expected
    assert gaps == ([("Model", "new")] if type(expected[0]) is Model else [])


def test_consumed_keys_are_not_gaps():
    class Aliased(BaseModel):
        amount: int = Field(alias="Amount")
        city: str = Field(validation_alias=AliasChoices("town", AliasPath("address", "city")))
        note: str

        @pydantic.model_validator(mode="before")
        @classmethod
        def rename_comment(cls, data):
            return {"note" if key == "comment" else key: item for key, item in data.items()}

    data = {"Amount": 1, "address": {"city": "Oslo"}, "comment": "x"}
    assert decode_with_gaps(Aliased, data)[1] == []
    assert [name for _, name in decode_with_gaps(Aliased, data | {"new": 1})[1]] == ["new"]
    [fields] = create_signature(Aliased).build_manifest().classes.values()
    assert fields.keys() == {"amount", "Amount", "city", "town", "address", "note"}


@pytest.mark.parametrize("cls", [Model, Forbidding, Data, Slotted, Pair])
@pytest.mark.parametrize("hint", [Any, list[Any]])
def test_tagged_object_reports_unknown_field(cls, hint):
    data = json.loads(encode([cls(cents=5)]))
    assert decode_with_gaps(hint, data) == ([cls(cents=5)], [])
    data[0]["value"]["currency"] = "JPY"
    assert decode_with_gaps(hint, data) == ([cls(cents=5)], [(cls.__name__, "currency")])


def test_hinted_object_with_tags_and_envelope_reports_unknown_field():
    value = {"cents": 5, "new": {"$py": "tuple", "value": [1]}}
    envelope = {"$py": "unset", "fields": {"": [["new"]]}, "value": value}
    gaps, payload = [], json.dumps(envelope, separators=(",", ":"))
    assert create_signature(Forbidding).decode_result(payload, gaps=gaps) == Forbidding(cents=5)
    assert [gap.name for gap in gaps] == ["new"]


def test_surplus_item_of_named_tuple_is_reported_and_raises():
    gaps = []
    with pytest.raises(PayloadError):
        create_signature(Pair).decode_result('[5,"JPY"]', gaps=gaps)
    assert [(gap.class_name, gap.name) for gap in gaps] == [("test_gaps.Pair", "1")]
    assert create_signature(Pair).build_manifest().classes == {
        "test_gaps.Pair": {"cents": "", "0": ""}
    }


def test_external_and_keyword_arguments_report_unknown_fields():
    def charge(*, order: Model): ...

    gaps, order = [], '{"cents":5,"new":1}'
    payload = f'[{{"$py":"keywords","value":{{"order":{order}}}}}]'
    Signature("charge", charge).decode_arguments(payload, gaps=gaps)
    create_signature(Model).decode_arguments(order, True, gaps=gaps)
    assert [gap.name for gap in gaps] == ["new", "new"]


@pytest.mark.parametrize(
    ("hint", "default"),
    [
        (str, "USD"),
        (float, 0),
        (int | None, None),
        (Decimal, Decimal("1.50")),
        (timedelta, timedelta(seconds=5)),
        (datetime, datetime(2030, 1, 1, tzinfo=UTC)),
        (tuple[int, ...], (1, 2)),
        (frozenset[str], frozenset("abcdef")),
    ],
)
def test_digest_of_default_equals_digest_of_dropped_value(hint, default):
    new_class = dataclasses.make_dataclass("Data", [("cents", int), ("added", hint, default)])
    new_signature, gaps = create_signature(new_class), []
    create_signature(Data).decode_result(new_signature.encode_result(new_class(1)), gaps=gaps)
    tagged = json.loads(encode(Data(1)))
    tagged["value"]["added"] = json.loads(encode(default))
    create_signature(Any).decode_result(json.dumps(tagged), gaps=gaps)
    expected = new_signature.build_manifest().classes["test_gaps.Data"]["added"]
    assert expected
    assert [gap.value_digest for gap in gaps] == [expected, expected]
    assert describe_classes([new_class, int, Typed]) == {
        "test_gaps.Data": {"cents": "", "added": expected}
    }


def test_misfit_names_the_surplus_parameter():
    def charge(cents: int, *, note: str = ""): ...

    signature = Signature("charge", charge)
    keyword = '[1,{"$py":"keywords","value":{"note":"","currency":"JPY"}}]'
    assert signature.describe_misfit('[1,"JPY"]') == Gap("parameter", "charge", "1")
    assert signature.describe_misfit(keyword) == Gap("parameter", "charge", "currency")
    for payload in ('["x"]', "[]", "not JSON", None):
        assert signature.describe_misfit(payload) == Gap("arguments", "charge")
    assert signature.build_manifest().parameters == ("0", "cents", "note")


def test_digest_depends_only_on_accepted_arguments():
    def original(cents: int, *, note: str = "") -> int: ...
    def other_result(cents: int, *, note: str = "x") -> Model: ...
    def other_keyword(cents: int, *, note: int = 0) -> int: ...
    def other_default(cents: int = 0, *, note: str = "") -> int: ...

    functions = original, other_result, other_keyword, other_default
    digests = [Signature("charge", function).build_manifest().digest for function in functions]
    assert digests[0] == digests[1] == Signature("charge", original).digest
    assert len(set(digests)) == 3


def test_manifest_tolerates_unresolved_hint():
    def charge(order: Undefined, *rest) -> Model: ...  # noqa: F821

    manifest = Signature("charge", charge).build_manifest()
    assert (manifest.parameters, manifest.schema) == (("0", "order", "*"), None)
    assert list(manifest.classes) == ["test_gaps.Model"]


def test_class_name_is_equal_in_a_script_and_a_package(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/orders.py").write_text(
        "import dataclasses, sys\n"
        "from perdure.shared.payloads.signature import Signature, describe_classes\n"
        "def charge(cents: int, tags: list[str]) -> str: ...\n"
        "Signature('charge', charge).build_manifest()\n"
        "@dataclasses.dataclass\n"
        "class Order:\n"
        "    cents: int = 0\n"
        "print(*describe_classes([Order]), 'pydantic_core' in sys.modules)\n"
    )
    for arguments in (["shop/orders.py"], ["-m", "shop.orders"], ["-c", "import shop.orders"]):
        output = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
        assert output == "orders.Order False\n"


def test_validator_that_modifies_its_input_is_applied_once():
    class Price(BaseModel):
        cents: Decimal

        @pydantic.model_validator(mode="before")
        @classmethod
        def convert_to_cents(cls, data):
            data["cents"] *= 100
            return data

    value, gaps = decode_with_gaps(Price, json.loads(encode({"cents": Decimal(2), "new": 1})))
    assert (value.cents, len(gaps)) == (200, 1)
