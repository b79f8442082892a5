"""An engine that restarts with the same code, after an input from outside the run has changed."""

import pytest

import perdure
from perdure import WorkflowStuck, activity, workflow
from tests.support.polling import wait_until


def build_app(default_timeout_s, call_options):
    @activity.define(timeout=default_timeout_s)
    async def charge() -> None: ...

    @workflow.define
    class Checkout:
        is_charged = is_closed = False

        async def run(self) -> str:
            await charge.with_options(**call_options)()
            self.is_charged = True
            await workflow.wait_until(lambda: self.is_closed)
            return "done"

        @workflow.query
        def has_charged(self) -> bool:
            return self.is_charged

        @workflow.signal
        def close_run(self) -> None:
            self.is_closed = True

    return charge, Checkout


async def finish_after_restart(db, first_app, second_app):
    async with perdure.embedded(*first_app, db=db) as client:
        handle = await client.start(first_app[1], id="checkout")
        await wait_until(lambda: handle.query("has_charged"))
    async with perdure.embedded(*second_app, db=db) as client:
        await client.handle("checkout").signal("close_run")
        return await client.handle("checkout").result()


async def test_the_options_of_a_definition_can_come_from_the_environment(tmp_path):
    assert await finish_after_restart(tmp_path / "db", build_app(5, {}), build_app(9, {})) == "done"


async def test_a_hidden_input_that_changes_a_recorded_option_makes_the_run_stuck(tmp_path):
    apps = build_app(5, {"priority": 1}), build_app(5, {"priority": 2})
    with pytest.raises(WorkflowStuck, match=r"with priority=1, got .* with priority=2"):
        await finish_after_restart(tmp_path / "db", *apps)
