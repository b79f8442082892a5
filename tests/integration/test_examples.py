import asyncio
import shlex
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import pytest

import perdure
from examples.account.app import Account
from examples.approval import app as approval
from examples.order import app as order
from examples.order_actor import app as actor
from examples.poker import app as poker
from perdure.testing import environment
from tests.support.processes import CHECKOUT, Processes

# The end of what each example prints when run with the command in its docstring.
EXPECTED_OUTPUT_SUFFIXES = {
    "order": '{"order_id": "1001", "tracking": "TRACK-1001", "total": "12.60"}',
    "order_actor": "refunded 1001\nreleased stock for 1001\ncancelled",
    "account": "the balance is only 120.50\nclosed with 120.50",
    "approval": "yacht: expired",
    "heartbeat": '"copied 10 pages; attempt 2 resumed at page 5"',
    "fan_out": "9592",
    "versioning": "letter to ada\nemail to grace",
    "poker": "",
}


@pytest.mark.parametrize("name", EXPECTED_OUTPUT_SUFFIXES)
def test_the_documented_command_prints_the_expected_output(name, tmp_path):
    command_line = (CHECKOUT / "examples" / name / "app.py").read_text().splitlines()[2]
    program, *arguments = shlex.split(command_line.replace("[PLAYERS]", "4"))
    command = [sys.executable, *{"python": [], "perdure": ["-m", "perdure"]}[program], *arguments]
    with Processes({"PERDURE_DB": str(tmp_path / "perdure.db")}) as processes:
        result = subprocess.run(
            command, cwd=CHECKOUT, env=processes.env, capture_output=True, text=True, timeout=60
        )
    assert result.returncode == 0, result.stderr
    assert result.stdout.rstrip().endswith(EXPECTED_OUTPUT_SUFFIXES[name])
    if name == "poker":
        assert sorted(result.stdout.split()[1::2]) == [f"player-{number}" for number in range(1, 5)]


async def test_a_declined_order_is_not_shipped():
    order_json = (CHECKOUT / "examples/order/order.json").read_text()
    declined = order.Order.model_validate_json(order_json).model_copy(update={"card": "0002"})
    async with environment(order) as env:
        handle = await env.client.start(order.order, declined)
        with pytest.raises(perdure.WorkflowFailed) as raised:
            await handle.result()
        history = await handle.history()
    scheduled = [event for event in history if event.type == "ActivityTaskScheduled"]
    assert isinstance(raised.value.__cause__, order.Refused)
    assert "ship" not in [event.activity.name for event in scheduled]


async def test_an_order_that_is_not_cancelled_ships(capsys):
    async with environment(actor) as env:
        handle = await env.client.start(actor.Order, "7")
        await env.advance(60)
        assert await handle.query(actor.Order.status) == "packing"
        assert await handle.result() == await handle.query(actor.Order.status) == "shipped"
    assert capsys.readouterr().out == "reserved stock for 7\ncharged 7\nshipped 7\n"


async def test_an_account_is_never_overdrawn():
    async with environment(Account) as env:
        account = await env.client.start(Account, Decimal(100))
        withdrawals = (account.update(Account.withdraw, Decimal(40)) for _ in range(3))
        outcomes = await asyncio.gather(*withdrawals, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes].count(perdure.UpdateRejected) == 1
        assert await account.query(Account.balance) == 20


async def test_an_approver_is_reminded_once(capsys):
    async with environment(approval) as env:
        request = await env.client.start(approval.Approval, "a desk")
        await env.advance(timedelta(days=2))
        await request.update(approval.Approval.decide, False, "Ada")
        assert await request.result() == "rejected by Ada"
    assert capsys.readouterr().out.count("Reminder") == 1


async def test_a_tournament_ranks_twenty_players_in_the_order_that_they_bust(engine):
    async with engine(poker) as client:
        ranking = await poker.play_tournament(client, 20)
        [tournament] = [run async for run in client.list(type="Tournament")]
        history = await client.handle(tournament.id).history()
        signals = [event for event in history if event.type == "WorkflowExecutionSignaled"]
        tables = [client.handle(run.id) async for run in client.list(type="Table")]
        assert [await table.result() for table in tables] == [None] * 3
        assert any([(await table.describe()).continued_from for table in tables])
    assert sorted(ranking) == sorted(f"player-{number}" for number in range(1, 21))
    busted = [signal.input.split('"')[-2] for signal in signals if signal.signal_name == "busted"]
    assert ranking[:0:-1] == busted
    assert signals[-1].input == f'[{{"{ranking[0]}":{20 * poker.BUY_IN}}}]'
