import asyncio
from datetime import datetime
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from perdure import (
    Failure,
    QueryFailed,
    SignalRejected,
    UpdateRejected,
    WorkflowCancelled,
    WorkflowStuck,
    activity,
    workflow,
)
from tests.support.polling import wait_until


class InvalidName(Failure):
    pass


@activity.define
async def capitalize(name: str) -> str:
    if not name.islower():
        raise InvalidName(name)
    return name.title()


@workflow.define
class Registration:
    def __init__(self, capacity: int):
        self.capacity = capacity
        self.attendees: list[str] = []
        self.closed = False

    async def run(self, capacity: int) -> list[str]:
        workflow.set_tags("open")
        await workflow.wait_until(lambda: self.closed)
        await workflow.handlers_finished()
        return self.attendees

    @workflow.signal
    def invite(self, name: str) -> None:
        self.attendees.append(name)

    @workflow.signal
    def close(self) -> None:
        self.closed = True

    @workflow.query
    def list_names(self) -> list[str]:
        return self.attendees

    @workflow.query
    def pop_last(self) -> str:
        return self.attendees.pop()

    @workflow.update
    async def book(self, name: str) -> str:
        self.capacity -= 1
        self.attendees.append(await capitalize(name))
        return self.attendees[-1]

    @book.validator
    def _check_capacity(self, name: str) -> None:
        if not self.capacity:
            raise ValueError("sold out")

    @workflow.update
    def divide_capacity(self, divisor: int) -> float:
        return self.capacity / divisor


async def test_signals_queries_and_updates(engine):
    async with engine(Registration, capitalize) as client:
        handle = await client.start(
            Registration, 1, signal=Registration.invite, signal_args=("Owner",)
        )
        bookings = [handle.update(Registration.book, name) for name in ("ann", "bob")]
        accepted, rejected = await asyncio.gather(*bookings, return_exceptions=True)
        assert (accepted, type(rejected)) == ("Ann", UpdateRejected)
        assert "sold out" in str(rejected)

        length = len(await handle.history())
        with pytest.raises(UpdateRejected):
            await handle.update(Registration.book, "cat")
        assert await handle.query(Registration.pop_last) == "Ann"
        assert await handle.query(Registration.list_names) == ["Owner", "Ann"]
        assert "wait_until" in str(await handle.stack())
        assert len(await handle.history()) == length
        assert [run.id async for run in client.list(tags=["open"])] == [handle.id]

        await handle.signal(Registration.close)
        assert await handle.result() == ["Owner", "Ann"]
        assert await handle.query(Registration.list_names) == ["Owner", "Ann"]


@workflow.define
class Transfers:
    is_approved = False

    async def run(self) -> None:
        pass

    @workflow.signal
    async def transfer_money(self) -> None:
        await workflow.wait_until(lambda: self.is_approved)
        await capitalize("credit")

    @workflow.signal
    def approve_transfer(self) -> None:
        self.is_approved = True


async def test_describe_names_the_handler_that_a_run_and_its_fork_wait_for(engine):
    async def wait_for_reason(handle):
        reason = "the handler of signal transfer_money to finish, before it ends"
        await wait_until(handle.describe, predicate=lambda run: run.waiting_for == [reason])

    async with engine(Transfers, capitalize) as client:
        handle = await client.start(Transfers, signal=Transfers.transfer_money)
        await wait_for_reason(handle)
        fork = await handle.fork((await handle.history())[-1].id)
        await wait_for_reason(fork)
        await fork.cancel()
        with pytest.raises(WorkflowCancelled):
            await fork.result()
        await handle.signal(Transfers.approve_transfer)
        await handle.result()
        assert "ActivityTaskCompleted" in [event.type for event in await handle.history()]


async def test_a_failure_or_an_unhandled_error_in_an_update_leaves_the_run_open(perdure_env):
    async with perdure_env() as env:
        handle = await env.client.start(Registration, 5)
        with pytest.raises(InvalidName):
            await handle.update(Registration.book, "ANN")
        with pytest.raises(WorkflowStuck, match="ZeroDivisionError"):
            await handle.update(Registration.divide_capacity, 0)
        with pytest.raises(QueryFailed, match="IndexError"):
            await handle.query(Registration.pop_last)
        with pytest.raises(QueryFailed, match="no query 'size'"):
            await handle.query("size")
        assert await handle.update(Registration.divide_capacity, 2) == 2


async def test_a_signal_that_no_handler_takes_is_rejected_to_its_sender(perdure_env):
    async with perdure_env() as env:
        handle = await env.client.start(Registration, 5)
        with pytest.raises(SignalRejected, match="no signal 'evict'"):
            await handle.signal("evict", "ann")
        with pytest.raises(SignalRejected, match="argument name of invite"):
            await handle.signal("invite", ["ann"])
        assert "WorkflowExecutionSignaled" not in [event.type for event in await handle.history()]
        await handle.signal(Registration.close)
        assert await handle.result() == []


@workflow.define
class Inbox:
    def __init__(self, received: list[int], run_count: int, total_count: int):
        self.received = received

    async def run(
        self, received: list[int], run_count: int, total_count: int
    ) -> tuple[list[int], int]:
        target_count = min(len(received) + 3, total_count)
        await workflow.wait_until(lambda: len(self.received) >= target_count)
        await capitalize("pause")
        if len(self.received) < total_count:
            workflow.continue_as_new(self.received, run_count + 1, total_count)
        return self.received, run_count

    @workflow.signal
    def append(self, number: int) -> None:
        self.received.append(number)


async def test_no_signal_is_lost_duplicated_or_reordered_by_continue_as_new(engine):
    async with engine(Inbox, capitalize) as client:
        inbox = await client.start(Inbox, [], 1, 120)
        for number in range(120):
            await inbox.signal(Inbox.append, number)
        received, run_count = await inbox.result()
    assert received == list(range(120))
    assert run_count > 1


@workflow.define
async def sleep_until_advised() -> int:
    while not workflow.info().continue_as_new_advised:
        await asyncio.gather(*(asyncio.sleep(1) for _ in range(1_000)))
    return workflow.info().history_length


async def test_info_advises_continue_as_new(perdure_env):
    async with perdure_env() as env:
        assert 10_000 <= await env.client.run(sleep_until_advised) < 13_000


class SupportRequest(BaseModel):
    title: str
    id: UUID = Field(default_factory=uuid4)
    opened: datetime = Field(default_factory=datetime.now)


@workflow.define
class SupportDesk:
    def __init__(self, first: SupportRequest):
        self.requests = [first]

    async def run(self, first: SupportRequest) -> list[SupportRequest]:
        await workflow.wait_until(lambda: len(self.requests) == 3)
        return self.requests

    @workflow.signal
    def add_by_signal(self, request: SupportRequest) -> None:
        self.requests.append(request)

    @workflow.update
    def add_by_update(self, request: SupportRequest) -> None:
        self.requests.append(request)

    @workflow.query
    def list_requests(self) -> list[SupportRequest]:
        return self.requests


async def test_defaults_that_a_sender_omitted_are_computed_once(perdure_env):
    async with perdure_env() as env:
        handle = await env.client.start("SupportDesk", {"title": "started"})
        await handle.update("add_by_update", {"title": "filed"})
        await handle.signal("add_by_signal", {"title": "posted"})
        requests = await handle.result()
        assert len({request["id"] for request in requests}) == 3
        assert await handle.query("list_requests") == requests


async def test_complete_arguments_need_no_input_marker(perdure_env):
    async with perdure_env() as env:
        handle = await env.client.start(SupportDesk, SupportRequest(title="complete"))
        await handle.update(SupportDesk.add_by_update, SupportRequest(title="too"))
        assert "MarkerRecorded" not in [event.type for event in await handle.history()]
