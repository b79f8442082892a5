"""Decimal digits, unset fields and results completed by task token reach the receiver intact."""

import asyncio
import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import uuid4

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, create_model

from perdure import PayloadError, WorkflowStuck, activity, workflow
from perdure.shared.graphs.payloads import decode_task_result
from perdure.shared.payloads.codec import decode, encode, get_codec, parse_json, to_plain
from perdure.shared.payloads.graph_values import TaskResult
from tests.integration.console.conftest import serve_console
from tests.support.polling import wait_until


class Line(BaseModel):
    price: Decimal = Field(alias="Price")
    weight: float = 0
    untyped: Any = None


@dataclass(frozen=True)
class Pair:
    price: Decimal
    untyped: Any


class Row(NamedTuple):
    price: Decimal
    untyped: Any


def decode_both_ways(text, hint):
    """Returns the value that the receiver gets from a sender with the definition, and without."""
    data = parse_json(text)
    return get_codec(hint).validate(data), decode(encode(data), hint)


@pytest.mark.parametrize(
    "digits", ["12345678901234567.89", "19.90", "20.0", "0.1", "-0.00", "1E+3", "1e-400", "7"]
)
def test_external_number_is_exact_for_decimal_and_a_float_otherwise(digits):
    exact, plain = Decimal(digits), json.loads(digits)
    for text, hint, expected in [
        ("N", Decimal, exact),
        ("N", Decimal | str | None, exact),
        ("N", float, float(digits)),
        ("N", Any, plain),
        ('{"a":[N]}', dict[str, list[Decimal]], {"a": [exact]}),
        ('{"$py":N}', dict[str, Decimal], {"$py": exact}),
        ('{"price":N,"untyped":[N]}', Pair, Pair(exact, [plain])),
        ("[N,N]", Row, Row(exact, plain)),
        (
            '[{"Price":N,"weight":N,"untyped":{"a":N}}]',
            list[Line],
            [Line(Price=exact, weight=plain, untyped={"a": plain})],
        ),
    ]:
        for value in decode_both_ways(text.replace("N", digits), hint):
            assert repr(value) == repr(expected)
            assert encode(value) == encode(expected)


def test_external_number_is_rejected_wherever_a_float_is():
    with pytest.raises(PayloadError, match="integer"):
        decode_both_ways("1.50", int)
    with pytest.raises(PayloadError, match="out of range"):
        parse_json("1e999")


class Address(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    city: str = "Oslo"
    street: str = ""


class Patch(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = "nobody"
    home: Address | None = None
    others: list[Address | None] = []
    by_name: dict[str, tuple[Address, int]] = {}


PATCHES = [
    Patch(),
    Patch(name="nobody", more=1),
    Patch(home=Address(street="High")),
    Patch(others=[Address(), None, Address(city="Oslo")], by_name={"a": (Address(street=""), 1)}),
]


@pytest.mark.parametrize("hint", [list[Patch], Any])
@pytest.mark.parametrize("patches", [*([patch] for patch in PATCHES), PATCHES, PATCHES[:3] * 20])
def test_unset_fields_stay_unset(patches, hint):
    payload = encode(patches, hint)
    decoded = decode(payload, list[Patch])
    assert decoded == patches
    for actual, expected in zip(decoded, patches, strict=True):
        assert actual.model_dump(exclude_unset=True) == expected.model_dump(exclude_unset=True)
    assert encode(decoded, hint) == payload
    assert to_plain(payload) == [patch.model_dump(mode="json") for patch in patches]


def test_unset_fields_stay_unset_in_sets_keys_and_root_models():
    addresses = {Address(city="Rome"), Address(street="High")}
    for value, hint in [
        (addresses, set[Address]),
        (dict.fromkeys(addresses), dict[Address, None]),
        (RootModel[list[Address]](list(addresses)), RootModel[list[Address]]),
    ]:
        decoded = decode(encode(value, hint), hint)
        fields_by_city = {
            address.city: address.model_fields_set for address in getattr(decoded, "root", decoded)
        }
        assert fields_by_city == {"Rome": {"city"}, "Oslo": {"street"}}


def test_a_new_default_does_not_change_a_stored_value():
    new_model = create_model("Address", city=(str, "Rome"), floor=(int, 0))
    decoded = decode(encode(Address(street="High"), Address), new_model)
    assert (decoded.city, decoded.model_fields_set) == ("Oslo", set())


def test_graph_reads_the_status_of_a_result_that_contains_a_model():
    assert decode_task_result(encode(TaskResult("failed_stop", "no", Address()))).message == "no"


class Quote(BaseModel):
    price: Decimal
    at: datetime = Field(default_factory=datetime.now)


class Parcel(BaseModel):
    inner: Quote


@activity.define
async def dump_set_fields(parcel: Parcel) -> dict[str, Any]:
    return parcel.model_dump(mode="json", exclude_unset=True)


@workflow.define
async def wrap_in_parcel(inner: Quote) -> dict[str, Any]:
    return await dump_set_fields(Parcel(inner=inner))


async def test_digits_and_unset_fields_pass_from_http_to_an_activity(embedded_engine):
    body = '{"workflow": "wrap_in_parcel", "args": [{"price": 12345678901234567.80}], "wait": true}'
    async with (
        embedded_engine([wrap_in_parcel, dump_set_fields]) as client,
        serve_console(client) as http,
    ):
        headers = {"Content-Type": "application/json"}
        reply = await http.post("/api/runs", content=body, headers=headers)
        assert reply.json()["result"] == {"inner": {"price": "12345678901234567.80"}}
        result = await client.run("wrap_in_parcel", Quote(price=Decimal("1.0")))
        assert result == {"inner": {"price": "1.0"}}


@pytest.fixture
async def deferred_activity(embedded_engine):
    """Yields a client, a run, its activity's token, and the event that lets the activity defer."""
    tokens, may_defer = [], asyncio.Event()

    @activity.define
    async def request_quote() -> Quote:
        tokens.append(activity.info().token)
        await may_defer.wait()
        activity.complete_later()

    @workflow.define
    async def get_quoted_price() -> Decimal:
        return (await request_quote()).price

    async def get_token():
        return tokens and tokens[0]

    async with embedded_engine([get_quoted_price, request_quote]) as client:
        handle = await client.start(get_quoted_price)
        await wait_until(get_token)
        yield client, handle, tokens[0], may_defer


async def test_invalid_result_is_rejected_and_the_token_stays_valid(deferred_activity):
    client, handle, token, may_defer = deferred_activity
    with pytest.raises(PayloadError, match="result, at price, is missing"):
        await client.complete_activity(token, {})
    may_defer.set()
    await wait_until(handle.describe, predicate=lambda run: "by token" in run.waiting_for[0])
    for invalid_result in "yes", None, [1], {"price": "free"}, Address(), uuid4(), (1, 2):
        with pytest.raises(PayloadError, match=r"^the activity's result.*$"):
            await client.complete_activity(token, invalid_result)
    await client.complete_activity(token, parse_json('{"price": 19.90}'))
    assert str(await handle.result()) == "19.90"


async def test_an_activity_that_is_still_running_can_be_completed(deferred_activity):
    client, handle, token, may_defer = deferred_activity
    await client.complete_activity(token, Quote(price=Decimal(1)))
    assert await handle.result() == 1
    may_defer.set()


@pytest.mark.parametrize("call", [activity.info, activity.heartbeat])
async def test_activity_api_call_in_a_workflow_is_reported(embedded_engine, call):
    @workflow.define
    async def call_activity_api() -> None:
        call()

    async with embedded_engine([call_activity_api]) as client:
        with pytest.raises(WorkflowStuck, match=rf"{call.__name__}\(\).*belongs in an activity"):
            await client.run(call_activity_api)
