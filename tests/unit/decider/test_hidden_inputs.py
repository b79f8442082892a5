"""A value from outside the run either has no effect on what was recorded, or makes it stuck."""

import asyncio
import ctypes
import os
import time
from operator import call

import pytest

from perdure import Failure, workflow
from tests.unit.decider.asyncio_stress import step
from tests.unit.decider.history_builder import expect_task_failure, replay_history


async def set_tag(value):
    workflow.set_tags(str(value))


async def return_value(value):
    return value


async def raise_with_message(value):
    raise Failure(f"rejected {value}")


async def raise_with_details(value):
    raise Failure("rejected", details=value)


async def continue_with_value(value):
    workflow.continue_as_new(value)


async def sleep_for_value(value):
    await asyncio.sleep(value)


async def call_with_option(value):
    await step.with_options(timeout=value)("a")


async def start_child_with_option(value):
    await workflow.run_child("child", priority=value)


RECORDED_USES = [
    set_tag,
    return_value,
    raise_with_message,
    raise_with_details,
    continue_with_value,
    sleep_for_value,
    call_with_option,
    start_child_with_option,
]


@pytest.mark.parametrize("use", RECORDED_USES)
def test_a_recorded_value_can_change_only_in_another_build(start_run, use):
    values = [1]

    @workflow.define
    async def use_value(_value=None):
        return await use(values[0])

    run = start_run(use_value)
    run.decide()
    replay_history(use_value, run.events, build=run.build).close()
    values[0] = 2
    replay_history(use_value, run.events, build="second").close()
    failure = expect_task_failure(lambda: replay_history(use_value, run.events, build=run.build))
    assert "the same build recorded it" in failure.message
    assert f"(at {__file__}:" in failure.message


def record_update(start_run, get_result, **options):
    @workflow.define
    class Seats:
        async def run(self):
            await workflow.wait_until(lambda: False)

        @workflow.update
        def reserve_seat(self):
            return get_result()

    run = start_run(Seats, verify=False, **options)
    run.decide(("u", "reserve_seat"))
    return run


@pytest.mark.parametrize("build", ["first", "second"])
@pytest.mark.parametrize(
    "results",
    [
        ("A1", "A2"),
        ({"seat": 1}, {"seat": 2, "row": 1}),
        ({"A1": 1}, {"A2": 1}),
        ([1], [2]),
        ("A1", {"seat": "A2"}),
    ],
)
def test_a_changed_update_result_is_reported_at_its_handler(start_run, results, build):
    run = record_update(start_run, iter(results).__next__)
    failure = expect_task_failure(run.deploy_code(run.workflow, build).decide)
    assert "expected the result of update u with" in failure.message
    assert "Seats.reserve_seat" in failure.traceback


@pytest.mark.parametrize(
    "results",
    [
        ({"seat": 1}, {"seat": 1, "row": 2}),
        ([{"seat": 1, "row": 2}], [{"seat": 1}]),
        (["b", "a"], ["a", "b"]),
        (None, "A1"),
        ("A1", {"seat": "A1", "class": "economy"}),
    ],
)
def test_another_build_can_change_the_fields_order_or_type_of_an_update_result(start_run, results):
    run = record_update(start_run, iter(results).__next__)
    assert run.deploy_code(run.workflow, "second").decide() == []


def test_an_update_result_of_release_0_1_0_is_not_compared(start_run):
    run = record_update(start_run, iter(["A1", "A2"]).__next__, build="")
    assert run.deploy_code(run.workflow, "new").decide() == []


def test_the_order_of_keys_is_not_a_difference(start_run):
    run = record_update(start_run, iter([{"a": 1, "b": 2}, {"b": 2, "a": 1}]).__next__)
    assert run.deploy_code(run.workflow).decide() == []


@pytest.mark.parametrize("texts", [(object(), object()), ("{'a', 'b'}", "{'b', 'a'}")])
def test_an_address_or_a_set_in_a_failure_message_is_not_a_difference(start_run, texts):
    remaining_texts = iter(texts)

    def raise_failure():
        raise Failure(f"expected {next(remaining_texts)}")

    run = record_update(start_run, raise_failure)
    assert run.deploy_code(run.workflow).decide() == []


SETTINGS = {"price": 1}
RETAINED_OBJECTS = []


def get_new_id():
    RETAINED_OBJECTS.append(object())
    return id(RETAINED_OBJECTS[-1])


UNGUARDED_INPUTS = {
    "id": get_new_id,
    "global variable": lambda: SETTINGS["price"],
    "environment": lambda: os.environ["PRICE"],
    "compiled randomness": ctypes.CDLL(None).rand,
    "clock called by compiled code": lambda: next(map(call, [time.monotonic_ns])),
}


@pytest.mark.parametrize("read_input", UNGUARDED_INPUTS.values(), ids=UNGUARDED_INPUTS)
@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_input_that_the_guard_allows_is_detected_if_it_was_recorded(
    start_run, monkeypatch, read_input, is_recorded
):
    @workflow.define
    async def charge_price():
        price = read_input()
        await step(str(price) if is_recorded else "constant")

    monkeypatch.setenv("PRICE", "1")
    run = start_run(charge_price, verify=False)
    run.decide()
    monkeypatch.setenv("PRICE", "2")
    monkeypatch.setitem(SETTINGS, "price", 2)
    run.deploy_code(charge_price).complete_activity(1, "")
    if is_recorded:
        assert "await step(str(price)" in expect_task_failure(run.decide).traceback
    else:
        assert run.decide() == ["the workflow's return"]
