"""A run's payloads outlive changes to their classes, to the clock and to outside state."""

import asyncio
import dataclasses
import itertools
import json
import re
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field

from perdure import Failure, PayloadError, activity, workflow
from perdure.decider.replay.history_loader import load_history
from perdure.shared.payloads.codec import encode
from perdure.shared.protocol import events as e
from tests.unit.decider.asyncio_stress import step
from tests.unit.decider.history_builder import expect_task_failure

ORDER = {"cents": 5, "currency": "JPY"}


class Order(BaseModel, extra="forbid"):
    cents: int


class Receipt(BaseModel):
    cents: int
    id: UUID = Field(default_factory=uuid4)


class Declined(Failure):
    def __init__(self, order):
        super().__init__("declined")
        self.order = order


def define_checkout(order_class):
    @activity.define(name="charge")
    async def charge(order: order_class) -> order_class: ...

    @workflow.define(name="checkout")
    class Checkout:
        async def run(self, order: order_class) -> None:
            await charge(order)
            await workflow.handle("other", workflow=Checkout.Other).result()

        @workflow.signal
        def add(self, order: order_class) -> None: ...

        @workflow.update
        def replace(self, order: order_class) -> int:
            return order.cents

        @workflow.query
        def price(self, order: order_class) -> int:
            return order.cents

    @workflow.define(name="other")
    async def other() -> order_class: ...

    Checkout.Other = staticmethod(other)
    return Checkout


def list_gaps(run):
    gaps = run.cached_replay.execution.buffer.gaps
    return [(gap.subject, gap.name, gap.is_forbidden) for gap in gaps]


def send_every_payload(run, order):
    run.events[0].input = json.dumps([order])
    run.decide()
    run.send_signal("add", order).complete_activity(1, order)
    run.decide(("u", "replace", order))
    assert not run.rejected_updates
    assert run.run_query("price", order) == 5
    [awaited] = [x for x in run.events if type(x) is e.AwaitExternalWorkflowExecutionInitiated]
    run.add_event(
        e.ChildWorkflowExecutionCompleted,
        initiated_event_id=awaited.id,
        started_event_id=0,
        execution=None,
        result=json.dumps(order),
    )
    assert run.decide()[-1] == "the workflow's return"


def test_every_received_payload_reports_its_unknown_fields(start_run):
    class Lenient(BaseModel):
        cents: int

    run = start_run(define_checkout(Lenient), Lenient(cents=5))
    send_every_payload(run, ORDER)
    subjects = {"checkout", "add", "charge", "replace", "price", "other"}
    assert set(list_gaps(run)) == {(subject, "currency", False) for subject in subjects}


def test_removed_field_is_dropped_from_accepted_payloads_although_forbidden(start_run):
    class Wide(Order):
        currency: str

    run = start_run(define_checkout(Wide), Wide(**ORDER))
    send_every_payload(run, ORDER)
    run.deploy_code(define_checkout(Order)).cached_replay.feed_events(run.events)
    run.cached_replay.flush()
    subjects = {"checkout", "add", "charge", "replace", "other"}
    assert set(list_gaps(run)) == {(subject, "currency", False) for subject in subjects}


@pytest.mark.parametrize("drops_forbidden_fields", [False, True])
def test_forbidden_field_in_new_payload(start_run, drops_forbidden_fields):
    run = start_run(define_checkout(Order), Order(cents=5), verify=False)
    run.decide()
    run.cached_replay.drops_forbidden_fields = drops_forbidden_fields
    decisions = run.send_signal("add", ORDER).decide()
    expected = [("add", "currency", True)] if drops_forbidden_fields else []
    assert (list_gaps(run), bool(decisions)) == (expected, not drops_forbidden_fields)


def test_rejected_input_is_rejected_again_in_replay(start_run):
    run = start_run(define_checkout(Order), Order(cents=5))
    run.events[0].input = json.dumps([ORDER])
    assert run.decide() == ["the workflow's failure"]
    run.deploy_code(run.workflow).cached_replay.feed_events(run.events)
    run.cached_replay.flush()
    assert run.cached_replay.has_ended()


def test_failure_reports_unknown_fields_of_its_attributes(start_run):
    run = start_run(define_checkout(Order), Order(cents=5))
    run.decide()
    run.fail_activity(1, Declined(Order(cents=5)))
    failure = run.events[-1].failure
    details = failure.details.replace('"cents":5', '"cents":5,"currency":"JPY"')
    run.events[-1].failure = type(failure)(failure.type, details=details, lineage=failure.lineage)
    run.decide()
    assert list_gaps(run) == [("charge", "currency", False)]


def test_marker_with_defaults_keeps_unknown_fields(start_run):
    run = start_run(define_checkout(Receipt), Receipt(cents=5), verify=False)
    run.events[0].input = json.dumps([ORDER])
    assert run.decide() == ["marker perdure:input:1", "activity charge (id 1)"]
    [recorded] = json.loads(run.decisions[0].details)
    assert recorded["value"] == ORDER | {"id": run.list_activity_inputs()[0][0]["value"]["id"]}


# A field with a default factory that a deploy adds


def define_ledger(entry_class):
    @activity.define(name="post")
    async def post(entry: entry_class) -> entry_class: ...

    @workflow.define(name="ledger")
    class Ledger:
        async def run(self, entry: entry_class) -> None:
            self.entries = [entry]
            self.entries.append(await post(entry))
            while True:
                await asyncio.sleep(1)

        @workflow.signal
        def add(self, entry: entry_class) -> None:
            self.entries.append(entry)

        @workflow.update
        def replace(self, entry: entry_class) -> None:
            self.entries.append(entry)

        @workflow.query
        def list_entries(self) -> str:
            return repr(self.entries)

    return Ledger


class Entry(BaseModel):
    cents: int


class DatedReceipt(Receipt):
    created: datetime = Field(default_factory=datetime.now)


@pytest.mark.parametrize("page_size", [1, 1_000])
async def test_added_default_factory_has_one_value_in_every_replay(start_run, page_size):
    run = start_run(define_ledger(Entry), Entry(cents=1), verify=False)
    run.decide()
    run.complete_activity(1, {"cents": 2}).send_signal("add", {"cents": 3})
    run.decide(("u", "replace", {"cents": 4}))

    async def iter_history_pages(workflow_id, run_id, first_id, last_id, *_options):
        for page in itertools.batched(run.events[first_id - 1 : last_id], page_size, strict=False):
            yield list(page)

    reader = SimpleNamespace(iter_history_pages=iter_history_pages)
    ids = None
    for timer_id, entry_class in ((1, Receipt), (3, DatedReceipt)):
        decisions = run.deploy_code(define_ledger(entry_class)).fire_timer(timer_id).decide()
        assert sum(name.startswith("marker perdure:input:late:") for name in decisions) == 4
        expected = run.run_query("list_entries")
        ids = ids or re.findall(r"UUID\(.*?\)", expected)
        assert re.findall(r"UUID\(.*?\)", expected) == ids
        assert len(set(ids)) == 4
        await load_history(
            run.deploy_code(run.workflow).cached_replay, reader, ("w", "r"), len(run.events)
        )
        run.cached_replay.flush()
        assert run.run_query("list_entries") == expected
        assert run.fire_timer(timer_id + 1).decide() == [f"timer {timer_id + 2}"]


# Checks

COUPONS = set()


def check_coupon(code):
    if datetime.now(UTC).year < 2000 or code not in COUPONS:  # The guard must allow the clock.
        raise ValueError("unknown coupon")
    return code


type Coupon = Annotated[str, AfterValidator(check_coupon)]


@activity.define
async def redeem(code: Coupon) -> Coupon: ...


@workflow.define
async def redeem_later(code: Coupon, other_code: str) -> Coupon:
    await redeem(other_code)
    try:
        await redeem("WINTER")
    except PayloadError:
        await asyncio.sleep(1)
    await redeem(code)
    return code


@pytest.fixture(autouse=True)
def reset_coupons():
    COUPONS.clear()
    COUPONS.update(("SPRING", "FALL"))


@pytest.mark.parametrize("is_by_name", [False, True])
def test_run_continues_after_its_values_stop_passing_a_check(start_run, is_by_name):
    run = start_run(redeem_later, "SPRING", "FALL")
    if is_by_name:
        run.events[0].input = '["SPRING","FALL"]'
    run.decide()
    assert run.complete_activity(1, "FALL").decide()[-1] == "timer 1"
    COUPONS.clear()
    run.deploy_code(redeem_later)
    assert run.fire_timer(1).decide() == ["activity redeem (id 2)"]
    run.complete_activity(2).events[-1].result = redeem.signature.encode_result(
        "SPRING", lambda *_: True
    )
    run.decide()
    assert run.result["value"] == "SPRING"


def test_validator_that_reads_outside_state_cannot_change_a_recorded_value(start_run):
    limits = [2]

    class Price(BaseModel):
        cents: Annotated[int, AfterValidator(lambda cents: min(cents, limits[0]))]

    @workflow.define
    async def charge_price(price: Price):
        await step(str(price.cents))

    run = start_run(charge_price, Price(cents=2))
    run.decide()
    limits[0] = 1
    failure = expect_task_failure(run.deploy_code(charge_price).decide)
    assert 'with ["2"], got activity step (id 1) with ["1"]' in failure.message


def test_value_that_never_passed_a_check_is_rejected(start_run):
    run = start_run(redeem_later, "SPRING", "WINTER")
    assert "unknown coupon" in expect_task_failure(run.decide).message
    run = start_run(redeem_later, "SPRING", "FALL")
    run.events[0].input = '["WINTER","FALL"]'
    assert run.decide() == ["the workflow's failure"]


@dataclasses.dataclass
class Voucher:
    code: Coupon


def test_unchecked_tagged_object_is_not_recorded_as_checked(start_run):
    @workflow.define
    async def redeem_voucher(voucher: Voucher) -> None:
        await redeem(voucher.code)

    run = start_run(redeem_voucher, Voucher("FALL"))
    run.events[0].input = encode([Voucher("WINTER")])
    assert "unknown coupon" in expect_task_failure(run.decide).message


def test_invalid_result_that_was_caught_is_invalid_in_replay(start_run):
    @workflow.define
    async def redeem_or_wait() -> None:
        try:
            await redeem("FALL")
        except PayloadError:
            await asyncio.sleep(1)

    run = start_run(redeem_or_wait)
    run.decide()
    assert run.complete_activity(1, "WINTER").decide()[-1] == "timer 1"
    assert run.fire_timer(1).decide() == ["the workflow's return"]
