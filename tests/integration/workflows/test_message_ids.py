import asyncio
import os

import pytest

import perdure
from perdure import Failure, MessageIdConflict, UpdateRejected, workflow
from perdure.shared.protocol import keys, requests
from perdure.testing import environment
from tests.support.polling import wait_until


@workflow.define
class Account:
    def __init__(self, balance: int = 0):
        self.balance, self.command, self.is_approved = balance, "", False

    async def run(self, balance: int = 0) -> int:
        await workflow.wait_until(lambda: bool(self.command))
        if self.command == "continue":
            workflow.continue_as_new(self.balance)
        return self.balance

    @workflow.signal
    def finish(self, command: str) -> None:
        self.command = command

    @workflow.signal
    def deposit(self, amount: int) -> None:
        self.balance += amount

    @workflow.signal
    def approve(self) -> None:
        self.is_approved = True

    @workflow.query
    def get_balance(self) -> int:
        return self.balance

    @workflow.update
    def withdraw(self, amount: int) -> int:
        self.balance -= amount
        return self.balance

    @withdraw.validator
    def check_withdrawal(self, amount: int) -> None:
        if amount > self.balance:
            raise ValueError("insufficient funds")

    @workflow.update
    async def borrow(self, amount: int) -> int:
        await workflow.wait_until(lambda: self.is_approved)
        self.balance += amount
        if amount > 100:
            raise Failure("over the credit limit")
        return self.balance


class RandomizedCodec:
    def encode(self, data):
        return os.urandom(8) + data[::-1]

    def decode(self, data):
        return data[8:][::-1]


async def test_two_clients_apply_a_message_once_across_continue_as_new(engine):
    async with engine(Account) as client, perdure.connect(**engine.settings) as other_client:
        handle = await client.start(Account)
        handles = [handle, other_client.handle(handle.id)] * 3
        for _ in range(2):
            await asyncio.gather(*(h.signal(Account.deposit, 10, id="d\0") for h in handles))
            results = await asyncio.gather(*(h.update("withdraw", 3, id="w") for h in handles))
            assert results == [7] * 6
            await handle.signal(Account.finish, "continue")
            assert await handle.query(Account.get_balance) == 7
        await handle.signal(Account.finish, "return")
        assert await handle.result() == 7
        await handle.signal("deposit", 10, id="d\0")
        assert await handle.update(Account.withdraw, 3, id="w") == 7


@pytest.mark.parametrize("codec", [None, f"{__name__}:RandomizedCodec"])
async def test_an_id_with_other_arguments_is_a_conflict(embedded_engine, codec):
    async with embedded_engine(Account, codec=codec) as client:
        handle = await client.start(Account)
        for _ in range(2):
            await handle.signal(Account.deposit, 10, id="d")
        results = await asyncio.gather(
            *(handle.update(Account.withdraw, amount, id="w") for amount in (1, 2, 1)),
            return_exceptions=True,
        )
        assert (results[0], type(results[1]), results[2]) == (9, MessageIdConflict, 9)
        for call in (
            handle.signal(Account.deposit, 11, id="d"),
            handle.update(Account.withdraw, 10, id="d"),
            client.start(Account, id=handle.id, signal="deposit", signal_args=[1], signal_id="d"),
        ):
            with pytest.raises(MessageIdConflict, match="'d'"):
                await call
        assert await handle.query(Account.get_balance) == 9


async def test_a_rejected_message_leaves_its_id_unused():
    async with environment(Account) as env:
        with pytest.raises(perdure.WorkflowNotFound):
            await env.client.handle("a").signal(Account.deposit, 5, id="d")
        handle = await env.client.start(Account, id="a")
        with pytest.raises(UpdateRejected):
            await handle.update(Account.withdraw, 2, id="w")
        await handle.signal(Account.deposit, 5, id="d")
        results = await asyncio.gather(
            *(handle.update(Account.withdraw, amount, id="w") for amount in (99, 2)),
            return_exceptions=True,
        )
        assert (type(results[0]), results[1]) == (UpdateRejected, 3)


async def test_started_updates_and_their_results_survive_a_restart(embedded_engine):
    async with embedded_engine(Account) as client:
        handle = await client.start(Account)
        with pytest.raises(UpdateRejected):
            await handle.start_update(Account.withdraw, 1)
        await handle.start_update(Account.borrow, 5, id="b")
    async with embedded_engine(Account) as client:
        handle = client.handle(handle.id)
        updates = [await handle.start_update(Account.borrow, 5, id="b") for _ in range(2)]
        failing = await handle.start_update(Account.borrow, 200)
        with pytest.raises(TimeoutError, match="update borrow"):
            await updates[0].result(timeout=0.01)
        results = asyncio.gather(*(update.result() for update in updates))
        await handle.signal(Account.approve)
        assert await results == [5, 5]
        with pytest.raises(Failure, match="credit limit"):
            await failing.result()
        assert await handle.query(Account.get_balance) == 205


async def test_an_update_that_its_run_abandons_has_an_unknown_outcome():
    async with environment(Account) as env:
        handle = await env.client.start(Account)
        update = await handle.start_update(Account.borrow, 5, id="b")
        await handle.terminate()
        for call in update.result(), handle.update(Account.borrow, 5, id="b"):
            with pytest.raises(perdure.OutcomeUnknown):
                await call


async def test_update_with_start_starts_or_joins_a_run(engine):
    async with engine(Account) as client:

        async def withdraw(amount, **options):
            options |= {"id": "a", "update": Account.withdraw, "update_args": [amount]}
            return await (await client.start(Account, 10, **options)).get_start_update_result()

        assert await asyncio.gather(*(withdraw(1, update_id="w") for _ in range(3))) == [9] * 3
        assert await withdraw(2) == 7
        with pytest.raises(UpdateRejected):
            await withdraw(99)
        await client.handle("a").signal(Account.finish, "return")
        assert await client.handle("a").result() == 7
        assert await withdraw(1, update_id="w", if_exists="rerun") == 9
        with pytest.raises(perdure.WorkflowClosed):
            await withdraw(1, if_exists="attach")


async def test_the_update_of_a_start_is_stored_before_any_decider_sees_it(embedded_engine):
    async with embedded_engine(Account) as client:
        await client.start(Account, 10, id="a", queue="later", update="withdraw", update_args=[4])
    async with embedded_engine(Account, queues=["later"]) as client:
        assert await client.handle("a").query(Account.get_balance) == 6


async def test_a_message_id_outlives_request_records_and_then_expires(monkeypatch, tmp_path):
    monkeypatch.setattr(requests, "LIFETIME_TICKS", 1)
    monkeypatch.setattr(requests, "MESSAGE_ID_LIFETIME_TICKS", 2)
    async with perdure.embedded(Account, db=str(tmp_path / "db")) as client:
        handle = await client.start(Account)
        await handle.signal(Account.deposit, 1, id="d")

        async def has_records(expected):
            [table] = await client.store.tables([(0, keys.build_deduplication_key(handle.id))])
            return list(table) == expected

        await wait_until(lambda: has_records([keys.build_message_record_id("d")]))
        await wait_until(lambda: has_records([]))
        await handle.signal(Account.deposit, 1, id="d")
        assert await handle.query(Account.get_balance) == 2


async def test_the_sync_client_has_message_ids(embedded_engine):
    def send_messages():
        with perdure.connect_sync(**embedded_engine.settings) as client:
            handle = client.start(Account, 9, update=Account.withdraw, update_args=[1])
            results = [handle.get_start_update_result()]
            for _ in range(2):
                handle.signal(Account.deposit, 10, id="d")
                results.append(handle.start_update(Account.withdraw, 2, id="w").result())
            return [*results, handle.update(Account.withdraw, 2, id="w")]

    async with embedded_engine(Account):
        assert await asyncio.to_thread(send_messages) == [8, 16, 16, 16]
