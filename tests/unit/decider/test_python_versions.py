"""Where Python 3.15 differs from 3.14: asyncio, lazy imports and frozendict."""

import asyncio
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

import pytest

from perdure import PayloadError, activity, workflow
from perdure.shared.definitions.app import App
from perdure.shared.payloads import codec
from tests.unit.decider.history_builder import expect_task_failure

since_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")


@activity.define
async def step(name: str) -> None: ...


@workflow.define
async def time_out_on_shield() -> None:
    async def raise_after_step():
        await step("shielded")
        raise KeyError("a bug")

    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(raise_after_step()), 1)
    await step("after")


def test_an_unhandled_error_behind_a_cancelled_shield_fails_the_decision_task(start_run):
    run = start_run(time_out_on_shield)
    run.decide()
    run.fire_timer(1).decide()
    assert "a bug" in expect_task_failure(run.complete_activity(1).decide).message


@workflow.define
class Stoppable:
    async def run(self, body_waits: bool) -> None:
        async with asyncio.TaskGroup() as self.group:
            self.group.create_task(step("slow"))
            await workflow.wait_until(lambda: not body_waits)
        await step("after")

    @workflow.signal
    def stop(self) -> None:
        self.group.cancel()


@since_3_15
@pytest.mark.parametrize("body_waits", [False, True])
@pytest.mark.parametrize("run_is_cancelled", [False, True])
def test_a_group_suppresses_its_own_cancel_but_not_the_runs(
    start_run, body_waits, run_is_cancelled
):
    run = start_run(Stoppable, body_waits)
    run.decide()
    assert run.send_signal("stop").decide() == ["a cancel of activity id 1"]
    if run_is_cancelled:
        assert run.request_cancel().decide() == []
    expected = "the workflow's cancellation" if run_is_cancelled else "activity step (id 2)"
    assert run.confirm_cancel(1).decide() == [expected]


STEPS = """
import time
from perdure import activity

LOADED = time.time()

@activity.define
async def charge() -> None: ...
"""
SHOP = """
from perdure import workflow
lazy from lazy_steps import charge
lazy from time import time
lazy import not_installed_here

@workflow.define
async def checkout() -> None:
    await charge()
    time()
"""


@pytest.fixture
def lazy_shop(tmp_path, monkeypatch):
    (tmp_path / "lazy_steps.py").write_text(STEPS)
    (tmp_path / "lazy_shop.py").write_text(SHOP)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("lazy_shop")
    del sys.modules["lazy_shop"], sys.modules["lazy_steps"]


@since_3_15
def test_an_app_serves_what_it_imports_lazily(lazy_shop, caplog):
    assert list(App(lazy_shop).activities) == [("charge", "")]
    assert "No module named 'not_installed_here'" in caplog.text


@since_3_15
def test_a_lazy_import_is_allowed_and_the_imported_code_is_guarded(start_run, lazy_shop):
    run = start_run(lazy_shop.checkout)
    assert run.decide() == ["activity charge (id 1)"]
    assert "reads the clock" in expect_task_failure(run.complete_activity(1).decide).message


@since_3_15
def test_a_frozendict_is_a_payload_like_any_mapping():
    frozen = frozendict  # noqa: F821 (a built-in since Python 3.15)
    value = frozen({"days": {date(2027, 1, day) for day in range(1, 9)}})
    for hint in Any, frozen[str, set[date]], Mapping[str, set[date]]:
        payload = codec.encode(value, hint)
        decoded = codec.decode(payload, hint)
        assert (type(decoded).__name__, decoded) == ("frozendict", value)
        [days] = codec.to_plain(payload).values()
        assert days == sorted(days)
    with pytest.raises(PayloadError, match="come back as"):
        codec.encode(frozen(a=True), frozen[str, int])
