"""Each row of the manual's table, on engines of two releases that share a store."""

import asyncio
import base64
import contextlib

import pytest
from click.testing import CliRunner
from pydantic import BaseModel, ConfigDict

import perdure
from perdure import activity, workflow
from perdure.cli import main
from perdure.engine import roles
from perdure.engine.backends import open_backend
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.telemetry.setup import serve_monitoring
from tests.integration.telemetry.test_monitoring import ANY_PORT, scrape_metrics
from tests.support.polling import wait_until
from tests.support.releases import RELEASES, release_2
from tests.support.releases.release_2 import Ledger, Onboarding, Payment


class Base64Codec:
    encode, decode = staticmethod(base64.b64encode), staticmethod(base64.b64decode)


CODEC = Base64Codec()


class Deployment:
    def __init__(self, client, settings, coordinator):
        self.client, self.coordinator = client, coordinator
        self._settings = settings
        self._roles = {}  # by build id and role name

    async def start(self, build_id, *role_names, app=None):
        app, settings = (
            App(app or RELEASES[build_id]),
            Settings.load(**self._settings, build_id=build_id),
        )
        for name in role_names or ("decider", "worker"):
            stack = self._roles[build_id, name] = contextlib.AsyncExitStack()
            backend = await stack.enter_async_context(open_backend(settings))
            role = (
                roles.open_decider(backend, app, ["default"])
                if name == "decider"
                else roles.open_worker(backend, app, ["default"], None, 1)
            )
            await stack.enter_async_context(role)
        await self._wait_for_members()

    async def stop(self, build_id=None, role_name=None):
        for key in list(self._roles):
            if build_id in (None, key[0]) and role_name in (None, key[1]):
                await self._roles.pop(key).aclose()
        await self._wait_for_members()

    async def count_open_runs(self):
        return {build.id: build.open_run_count for build in await self.client.list_builds()}

    async def _wait_for_members(self):
        await wait_until(
            self.client.workers,
            predicate=lambda members: {(m.build_id, m.role) for m in members} == self._roles.keys(),
        )


@pytest.fixture
def codec_name():
    return None


@pytest.fixture
async def deployment(services_engine, codec_name):
    settings = services_engine.settings | {"codec": codec_name}
    async with (
        roles.run_coordinator(Settings.load(**settings)) as coordinator,
        perdure.connect(**settings) as client,
    ):
        deployment = Deployment(client, settings, coordinator)
        yield deployment
        await deployment.stop()


with_and_without_codec = pytest.mark.parametrize(
    "codec_name", [None, f"{__file__}:CODEC"], ids=["plain", "codec"]
)


async def start_ledger(client, *args):
    """Returns once the run has made its first decision."""
    handle = await client.start(Ledger, *args or [Payment(1)])
    await wait_until(handle.describe, predicate=lambda run: run.build_id)
    return handle


async def close_ledger(handle):
    await handle.signal("close")
    return await handle.result(timeout=30)


async def wait_for_reason(handle, text):
    return await wait_until(handle.describe, predicate=lambda run: text in run.waiting_for[0])


async def test_a_build_that_has_a_new_handler_gets_its_messages(deployment):
    await deployment.start("1")
    signalled, updated, queried = [await start_ledger(deployment.client) for _ in range(3)]
    with pytest.raises(perdure.SignalRejected, match="no signal 'refund'"):
        await signalled.signal(Ledger.refund, 5)
    with pytest.raises(perdure.UpdateRejected, match="no update 'annotate'"):
        await updated.update(Ledger.annotate, "note")
    with pytest.raises(perdure.QueryFailed, match="no query 'count_entries'"):
        await queried.query(Ledger.count_entries)

    await deployment.start("2")
    await signalled.signal(Ledger.refund, 5)
    assert await updated.update(Ledger.annotate, "note") == "note"
    await wait_until(lambda: queried.query(Ledger.count_entries))
    assert sorted(await close_ledger(signalled)) == ["-5 USD", "1 USD", "fee 100"]
    assert sorted(await close_ledger(updated)) == ["1 USD", "fee 100", "note"]


@with_and_without_codec
async def test_a_new_field_waits_for_a_worker_that_has_it(deployment):
    await deployment.start("1", "worker")
    await deployment.start("2", "decider")
    handle = await start_ledger(deployment.client, Payment(100, "JPY"))
    run = await wait_for_reason(
        handle, "build 1 does not know the field release_1.Payment.currency"
    )
    assert (run.status, run.activities[0].attempt) == ("running", 1)
    async with serve_monitoring(ANY_PORT, [deployment.coordinator]) as port:
        assert (await scrape_metrics(port))("incompatible_tasks", cause="field") == 1
    await deployment.start("2", "worker")
    assert await close_ledger(handle) == ["100 JPY", "fee 90"]


async def test_a_worker_has_not_removed_a_field_that_only_deciders_have_had(deployment):
    await deployment.start("2", "decider")
    await deployment.start("1", "worker")
    handle = await start_ledger(deployment.client, Payment(100, "JPY"))
    await wait_for_reason(handle, "build 1 does not know the field")
    await deployment.start("2", "worker")
    assert await close_ledger(handle) == ["100 JPY", "fee 90"]


async def test_a_worker_drops_a_field_that_an_earlier_worker_had(deployment):
    await deployment.start("2")
    await deployment.stop("2", "worker")
    await deployment.start("1", "worker")
    handle = await start_ledger(deployment.client, Payment(100, "JPY"))
    assert await close_ledger(handle) == ["100 USD", "fee 90"]


async def test_a_run_that_waits_for_a_build_counts_for_it_and_rejects_queries(
    deployment, service_env
):
    await deployment.start("1")
    await deployment.start("2", "decider")
    await deployment.stop("2")
    handle = await deployment.client.start(Ledger, Payment(1, "JPY"))
    for _ in range(2):  # the first query can arrive before the task is returned
        with pytest.raises(perdure.QueryFailed, match="build 1 does not know the field"):
            await handle.query("get_fee")
    assert await deployment.count_open_runs() == {"2": 1, "1": 0}
    result = await asyncio.to_thread(CliRunner().invoke, main, ["builds"], env=service_env)
    rows = [line.split() for line in result.stdout.splitlines()[1:]]
    assert rows == [["2", "0", "0", "1"], ["1", "1", "1", "0"]]


async def test_a_waiting_task_delays_none_that_the_old_build_can_take(deployment):
    await deployment.start("1", "worker")
    await deployment.start("2", "decider")
    await wait_for_reason(await start_ledger(deployment.client, Payment(1, "JPY")), "another build")
    assert await close_ledger(await start_ledger(deployment.client)) == ["1 USD", "fee 90"]


@pytest.mark.parametrize(
    ("args", "reason", "entries"),
    [
        ((Payment(1, "JPY"),), "the field release_1.Payment.currency in Ledger", ["1 JPY"]),
        ((Payment(1), "note"), "parameter number 2 of Ledger", ["note", "1 USD"]),
    ],
)
async def test_a_client_can_be_deployed_before_the_deciders(deployment, args, reason, entries):
    await deployment.start("1")
    handle = await deployment.client.start(Ledger, *args)
    await wait_for_reason(handle, reason)
    await deployment.start("2")
    assert await close_ledger(handle) == [*entries, "fee 90"]


async def test_a_start_by_name_may_use_a_parameter_that_only_the_newest_build_has(deployment):
    await deployment.start("1", "worker")
    await deployment.start("2")
    await deployment.start("1", "decider")
    handle = await deployment.client.start("Ledger", {"cents": 1}, "note")
    assert await close_ledger(handle) == ["note", "1 USD", "fee 90"]
    with pytest.raises(perdure.PayloadError, match="too many"):
        await deployment.client.start("Ledger", {"cents": 1}, "note", 3)


@pytest.mark.parametrize("is_old_build_known", [True, False])
async def test_a_rollback_waits_for_a_build_that_knows_the_patch(deployment, is_old_build_known):
    if is_old_build_known:
        await deployment.start("1", "worker")
    await deployment.start("2")
    handle = await start_ledger(deployment.client)
    await deployment.start("1", "decider")
    await deployment.stop("2", "decider")
    with pytest.raises(perdure.QueryFailed, match="does not know the patch 'discount'"):
        await wait_until(lambda: handle.query("get_fee"), predicate=lambda fee: fee != 90)
    await handle.signal("close")
    await wait_for_reason(handle, "patch 'discount', which changed self.fee")
    assert (await deployment.count_open_runs())["2"] == 1
    await deployment.start("2", "decider")
    assert await handle.result(timeout=30) == ["1 USD", "fee 90"]


async def test_open_runs_finish_on_the_old_build_and_new_runs_start_on_the_new(deployment):
    client = deployment.client
    await deployment.start("1")
    old_run, ledger = await client.start(Onboarding), await start_ledger(client)
    for handle in old_run, ledger:
        await wait_for_reason(handle, "a signal")
    await deployment.stop("1", "decider")
    await deployment.start("2")
    await deployment.start("1", "decider")
    new_run = await client.start(Onboarding)
    await wait_for_reason(new_run, "a signal")
    assert await deployment.count_open_runs() == {"2": 1, "1": 1}
    for handle in old_run, new_run:
        await handle.signal("close")
    assert [await old_run.result(), await new_run.result()] == [1, 2]
    assert await deployment.count_open_runs() == {"2": 0, "1": 0}
    await deployment.stop("1")
    assert await deployment.count_open_runs() == {"2": 1}
    assert await close_ledger(ledger) == ["1 USD", "fee 100"]


async def test_a_run_that_no_live_build_replays_is_stuck_until_one_does(deployment):
    await deployment.start("1")
    handle = await deployment.client.start(Onboarding)
    await wait_for_reason(handle, "a signal")
    await deployment.stop("1")
    await deployment.start("2")
    await handle.signal("close")
    await wait_until(handle.describe, predicate=lambda run: run.status == "stuck")
    await deployment.start("1", "decider")
    assert await handle.result(timeout=30) == 1


def define_order(has_coupon):
    class Order(BaseModel):
        model_config = ConfigDict(extra="forbid")
        sku: str
        if has_coupon:
            coupon: str = ""

    @activity.define
    async def ship(order: Order) -> Order:
        return order

    @workflow.define
    class Shop:
        def __init__(self):
            self.orders = []

        async def run(self, order: Order) -> list[str]:
            await workflow.wait_until(lambda: self.orders)
            return [(await ship(each)).sku for each in [order, *self.orders]]

        @workflow.signal
        def add(self, order: Order) -> None:
            self.orders.append(order)

    return Order, Shop, ship


@with_and_without_codec
async def test_removing_a_forbidden_field_is_safe_and_a_misspelled_one_is_an_error(deployment):
    (order_class, shop, ship), (_, *later) = define_order(True), define_order(False)
    await deployment.start("with", "decider", app=[shop, ship])
    handle = await deployment.client.start(shop, order_class(sku="a", coupon="x"))
    await wait_for_reason(handle, "a signal")
    await deployment.stop("with")
    await deployment.start("without", app=later)
    with pytest.raises(perdure.SignalRejected, match="at skew, is not a known field"):
        await handle.signal("add", {"sku": "b", "skew": 1})
    await handle.signal(shop.add, order_class(sku="b", coupon="y"))
    assert await handle.result(timeout=30) == ["a", "b"]


def define_export(has_currency):
    """Attempt 1 sends a heartbeat and runs until it is stopped. Others return what they read."""

    class Job(BaseModel):
        if has_currency:
            note: str = ""  # a harmless gap, which must not hide the gap in the details

    class Cursor(BaseModel):
        row: int
        if has_currency:
            currency: str = "USD"

    @activity.define
    async def export(job: Job) -> dict:
        if (info := activity.info()).attempt == 1:
            activity.heartbeat(Cursor(row=7, currency="JPY"), progress=0.5)
            await asyncio.Event().wait()
        return {"attempt": info.attempt, **info.last_heartbeat_as(Cursor).model_dump()}

    @workflow.define
    async def run_export() -> dict:
        return await export(Job())

    return [run_export, export]


async def interrupt_export(deployment):
    await deployment.start("with", app=define_export(True))
    handle = await deployment.client.start("run_export")
    await wait_until(handle.describe, predicate=lambda run: any(a.progress for a in run.activities))
    await deployment.stop("with", "worker")
    return handle


async def test_a_new_field_of_heartbeat_details_waits_for_a_worker_that_has_it(deployment):
    await deployment.start("without", "worker", app=define_export(False))
    await deployment.stop("without")
    handle = await interrupt_export(deployment)
    await deployment.start("without", "worker", app=define_export(False))
    await wait_for_reason(handle, "Cursor.currency in the heartbeat's details")
    await deployment.start("with", "worker", app=define_export(True))
    assert await handle.result(timeout=30) == {"attempt": 2, "row": 7, "currency": "JPY"}


async def test_a_removed_field_of_heartbeat_details_is_dropped(deployment):
    handle = await interrupt_export(deployment)
    await deployment.start("without", "worker", app=define_export(False))
    assert await handle.result(timeout=30) == {"attempt": 2, "row": 7}


async def test_an_extra_key_that_no_build_has_is_ignored(deployment):
    await deployment.start("1")
    handle = await deployment.client.start("Ledger", {"cents": 1, "source": "webhook"})
    await handle.signal("pay", {"cents": 2, "source": "webhook"})
    assert sorted(await close_ledger(handle)) == ["1 USD", "2 USD", "fee 100"]


async def test_a_task_that_waits_for_a_build_holds_no_permit(deployment):
    limited = release_2.settle.with_options(limit=perdure.Limit("bank", concurrency=1))

    @workflow.define
    async def pay(payment: Payment) -> str:
        return (await limited(payment)).currency

    await deployment.start("1", "worker")
    await deployment.start("2", "decider", app=[release_2, pay])
    waiting = await deployment.client.start(pay, Payment(1, "JPY"))
    await wait_for_reason(waiting, "another build")
    assert await deployment.client.run(pay, Payment(1)) == "USD"
    await deployment.start("2", "worker")
    assert await waiting.result(timeout=30) == "JPY"


async def test_a_workflow_is_told_that_its_signal_has_no_handler(deployment):
    @workflow.define
    async def send_refund(ledger_id: str) -> str:
        try:
            await workflow.handle(ledger_id).signal("refund", 1)
        except perdure.ChildError as error:
            return str(error)
        return "sent"

    await deployment.start("1", app=[RELEASES["1"], send_refund])
    ledger = await start_ledger(deployment.client)
    assert "no handler accepts it" in await deployment.client.run(send_refund, ledger.id)


async def test_a_patch_call_can_be_deleted(deployment):
    def define_checkout(has_call):
        @workflow.define
        class Checkout:
            is_closed = False

            async def run(self) -> int:
                price = 90 if not has_call or workflow.patched("discount") else 100
                await workflow.wait_until(lambda: self.is_closed)
                return price

            @workflow.signal
            def close(self) -> None:
                self.is_closed = True

        return Checkout

    await deployment.start("patched", "decider", app=define_checkout(True))
    handle = await deployment.client.start("Checkout")
    await wait_for_reason(handle, "a signal")
    await deployment.stop("patched")
    await deployment.start("cleaned", "decider", app=define_checkout(False))
    assert await close_ledger(handle) == 90
