"""The real roles, with a client whose frames are lost or duplicated, or get no reply."""

import asyncio
import contextlib
from random import Random

import pytest

import perdure
from perdure.engine.backends import Backend
from perdure.engine.clients import open_client
from perdure.engine.roles import open_coordinator, open_decider
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.runtime import Runtime, Timing
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.transport.hub import Hub
from perdure.starter.rpc.rpc_client import RpcClient
from tests.integration.client import app
from tests.integration.client.app import Cart
from tests.support.managed_process import find_free_port
from tests.support.polling import wait_until
from tests.support.proxy import Proxy

FAST_RUNTIME = Runtime(
    timing=Timing(heartbeat_interval_s=0.005, resend_interval_s=0.01, member_timeout_s=0.05)
)


class LossyTransport:
    def __init__(self, inner):
        self.inner, self.random = inner, Random(7)
        self.send_loss_rate = self.receive_loss_rate = 0
        self.close, self.set_aside = inner.close, inner.set_aside

    async def open(self, addresses, receive, reconnected):
        def maybe_receive(frame):
            if self.random.random() >= self.receive_loss_rate:
                receive(frame)

        await self.inner.open(addresses, maybe_receive, reconnected)

    def send(self, address, frame):
        if self.random.random() >= self.send_loss_rate:
            for _ in range(self.random.choice([1, 2])):
                self.inner.send(address, frame)


def create_backend():
    return Backend(
        Settings(shards=1), SqliteStore(":memory:"), Hub().connect, PayloadProcessor(), Runtime()
    )


@contextlib.asynccontextmanager
async def open_lossy_client(timeout_s=60):
    backend = create_backend()
    transport = LossyTransport(backend.create_transport())
    async with (
        open_coordinator(backend, single_coordinator=True),
        open_decider(backend, App(app), ["default"]),
        open_client(backend, RpcClient(transport, FAST_RUNTIME, timeout_s=timeout_s)) as client,
    ):
        await client.workers()
        yield client, transport


async def test_lost_and_duplicated_frames_change_neither_order_nor_count():
    items = [str(number) for number in range(200)]
    async with open_lossy_client() as (client, transport):
        transport.send_loss_rate = transport.receive_loss_rate = 0.4
        cart = await client.start(Cart)
        calls = []
        for item in items:
            calls.append(asyncio.create_task(cart.signal(Cart.put, item)))
            await asyncio.sleep(0.001)
        await asyncio.gather(*calls, cart.signal(Cart.close))
        assert await cart.result() == items


async def test_a_signal_times_out_but_a_result_keeps_waiting(caplog):
    async with open_lossy_client(timeout_s=0.3) as (client, transport):
        cart = await client.start(Cart)
        result = asyncio.create_task(cart.result())
        transport.receive_loss_rate = 1
        with pytest.raises(perdure.OutcomeUnknown, match="may or may not"):
            await cart.signal(Cart.close)
        assert "no coordinator answers" in caplog.text
        assert not result.done()
        transport.receive_loss_rate = 0
        assert await result == []


async def test_a_cancelled_call_unblocks_the_calls_queued_behind_it():
    async with open_lossy_client() as (client, transport):
        cart = await client.start(Cart)
        transport.send_loss_rate = 1
        dropped = asyncio.create_task(cart.signal(Cart.put, "dropped"))
        queued = asyncio.create_task(cart.signal(Cart.close))
        await wait_until(lambda: client.rpc_client.has_pending_request(cart.id))
        dropped.cancel()
        await asyncio.wait([dropped])
        await asyncio.sleep(0)
        transport.send_loss_rate = 0
        await queued
        assert await cart.result() == []


async def test_a_call_without_a_coordinator_is_known_to_have_no_effect():
    backend = create_backend()
    async with open_client(
        backend, RpcClient(backend.create_transport(), FAST_RUNTIME, timeout_s=0.05)
    ) as client:
        with pytest.raises(perdure.Unavailable, match="perdure coordinator") as raised:
            await client.handle("any").cancel()
        assert not isinstance(raised.value, perdure.OutcomeUnknown)
        with pytest.raises(perdure.Unavailable, match="perdure coordinator"):
            await client.workers()
    with pytest.raises(perdure.Unavailable, match="closed"):
        await client.handle("any").cancel()


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
async def test_a_failed_first_connection_names_the_host_but_not_the_password(
    services_engine, scheme
):
    unreachable = {f"{scheme}_url": f"{scheme}://me:hunter2@127.0.0.1:{find_free_port()}/"}
    with pytest.raises(perdure.Unavailable, match=r"127\.0\.0\.1") as raised:
        async with perdure.connect(**services_engine.settings | unreachable):
            pass
    assert "hunter2" not in str(raised.value)


async def test_calls_and_reads_are_retried_after_dropped_connections(services_engine, caplog):
    direct = services_engine.settings
    with Proxy(direct["redis_url"]) as redis, Proxy(direct["amqp_url"]) as rabbit:
        proxied = direct | {"redis_url": redis.url, "amqp_url": rabbit.url}
        async with services_engine(app), perdure.connect(**proxied) as client:
            cart = await client.start(Cart)
            redis.drop_connections(reject_new=True)
            rabbit.drop_connections(reject_new=True)
            calls = asyncio.gather(cart.history(), cart.signal(Cart.close), cart.result())
            await wait_until(lambda: "still trying" in caplog.text)
            redis.restore_connectivity()
            rabbit.restore_connectivity()
            history, _, result = await calls
            assert (history[0].type, result) == ("WorkflowExecutionStarted", [])
