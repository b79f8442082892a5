import asyncio
import json

import pytest
from click.testing import CliRunner

from perdure.cli import main
from perdure.shared.definitions.app import App
from perdure.starter.visibility.export import event_to_json
from tests.support.polling import wait_until

SOURCE = """
import asyncio
from perdure import activity, workflow

@activity.define
async def reserve() -> None: ...

@workflow.define
async def {name}(wait: bool) -> None:
    {first}
    if wait:
        await asyncio.sleep(3600)
"""


@pytest.fixture
def write_app(tmp_path):
    def write(label, first="await reserve()", name="order"):
        path = tmp_path / f"{tmp_path.name}_{label}.py"
        path.write_text(SOURCE.format(first=first, name=name))
        return str(path)

    return write


@pytest.fixture
async def run_check(embedded_engine, write_app, tmp_path):
    """Creates an open run and a closed one, and exports the closed run's history to a file."""
    async with embedded_engine(App(write_app("old"))) as client:
        waiting = await client.start("order", True, id="waiting")
        await wait_until(waiting.describe, predicate=lambda run: run.timers)
        await client.run("order", False, id="done")
        exported = [event_to_json(event) for event in await client.handle("done").history()]
    (tmp_path / "done.json").write_text(json.dumps(exported), encoding="utf-8-sig")

    def invoke_cli(*arguments):
        return CliRunner().invoke(main, ["check", *arguments, "--db", str(tmp_path / "perdure.db")])

    return lambda *arguments: asyncio.to_thread(invoke_cli, *arguments)


async def test_check_replays_open_runs_and_writes_nothing(run_check, write_app, tmp_path):
    stored = (tmp_path / "perdure.db").read_bytes()
    safe = await run_check(write_app("safe", "await reserve.with_options(priority=1)()"))
    assert (safe.exit_code, safe.stdout, safe.stderr) == (0, "", "1 run checked; 0 would break\n")

    changed = write_app("changed", "await asyncio.sleep(1)")
    failed = await run_check(changed)
    assert failed.exit_code == 1
    assert "waiting (order) would break" in failed.stdout
    assert "expected activity reserve (id 1), got timer 1" in failed.stdout
    assert f'File "{changed}", line 10' in failed.stdout

    renamed = write_app("renamed", name="purchase")
    [result] = json.loads((await run_check(renamed, "--json")).stdout)
    assert (result["workflow_id"], result["status"]) == ("waiting", "unknown")
    assert (await run_check(renamed, "--skip-unknown")).exit_code == 0
    assert (tmp_path / "perdure.db").read_bytes() == stored


async def test_check_replays_exported_histories(run_check, write_app, tmp_path):
    file = tmp_path / "done.json"
    assert (await run_check(write_app("same"), str(file))).exit_code == 0
    failed = await run_check(write_app("changed", "pass"), "--history", str(tmp_path))
    assert failed.exit_code == 1
    assert "done (order) would break" in failed.stdout

    events = json.loads(file.read_bytes())
    for content, cause in [({}, "array"), (events[:2] + events[3:], "event 4"), ([1], "event")]:
        file.write_text(json.dumps(content))
        rejected = await run_check(write_app("same"), str(file))
        assert rejected.exit_code == 1
        assert "done.json" in rejected.stderr
        assert cause in rejected.stderr


PAYMENT_SOURCE = """
import asyncio
from dataclasses import dataclass
from perdure import workflow

@dataclass
class Payment:
    cents: int
    {field}

@workflow.define
async def pay(payment: Payment) -> None:
    await asyncio.sleep(3600)
"""


async def test_check_reports_a_field_that_the_code_lacks(embedded_engine, tmp_path):
    paths = {}
    for label, field in {"old": "", "new": "currency: str = 'USD'", "later": "# removed"}.items():
        paths[label] = tmp_path / f"{tmp_path.name}_{label}.py"
        paths[label].write_text(PAYMENT_SOURCE.format(field=field))
    for label, currency in ("old", "USD"), ("new", "JPY"):
        async with embedded_engine(App(str(paths[label]))) as client:
            payment = {"cents": 1, "currency": currency}
            handle = await client.start("pay", payment, id=currency)
            await wait_until(handle.describe, predicate=lambda run: run.timers)

    def run_check(label):
        arguments = ["check", str(paths[label]), "--db", str(tmp_path / "perdure.db")]
        return asyncio.to_thread(CliRunner().invoke, main, arguments)

    rollback, removal = await run_check("old"), await run_check("later")
    assert (rollback.exit_code, rollback.stderr) == (1, "2 runs checked; 1 would break\n")
    assert "JPY (pay) would wait for another build" in rollback.stdout
    assert "Payment.currency in pay" in rollback.stdout
    assert (removal.exit_code, removal.stdout) == (0, "")
    assert removal.stderr.startswith("1 run would drop a value: build ")
