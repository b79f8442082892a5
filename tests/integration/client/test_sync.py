import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import perdure
from perdure.starter import SyncClient
from tests.integration.client import app
from tests.integration.client.app import Cart
from tests.support.polling import wait_until_sync


@pytest.fixture
def client(engine):
    with SyncClient(engine(app)), perdure.connect_sync(**engine.settings) as client:
        yield client


def test_a_list_longer_than_one_batch_is_complete(client):
    with ThreadPoolExecutor(16) as pool:
        ids = list(pool.map(lambda number: client.start(app.doubling, number).id, range(140)))
    assert sorted(run.id for run in client.list()) == sorted(ids)
    assert len(list(client.list(limit=130))) == 130


def test_blocking_calls_work_from_any_thread(client):
    with ThreadPoolExecutor(8) as pool:
        doubled = pool.map(lambda number: client.run(app.doubling, number), range(20))
        assert list(doubled) == list(range(0, 40, 2))
    cart = client.start(Cart, id="cart")
    assert cart.update(Cart.add, "pen") == 1
    assert cart.query(Cart.item, 0) == "pen"
    assert [run.id for run in client.list(status="running")] == ["cart"]
    assert next(cart.watch()).event.id == 1
    with pytest.raises(TimeoutError):
        cart.result(timeout=0.01)
    cart.signal(Cart.close)
    assert client.handle("cart", workflow=Cart).result() == ["pen"]
    assert [change.event for change in client.watch("cart")] == cart.history()
    assert next(cart.watch(next(cart.watch()).cursor)).event.id == 2
    assert list(client.schedules.list()) == []
    with pytest.raises(perdure.AlreadyStarted):
        client.start(Cart, id="cart")

    async def run_inside_event_loop():
        return client.run(app.doubling, 2)

    assert asyncio.run(run_inside_event_loop()) == 4
    client.close()
    with pytest.raises(perdure.Unavailable, match="closed"):
        cart.describe()


def count_sockets():
    return len(psutil.Process().net_connections("all"))


def test_an_unreferenced_client_releases_its_thread_and_sockets(client, engine):
    client.start(app.doubling, 2, id="doubling").result()
    threads, socket_count = set(threading.enumerate()), count_sockets()
    handle = perdure.connect_sync(**engine.settings).handle("doubling")
    gc.collect()
    assert handle.result() == 4  # The handle keeps the connection open.
    events = handle.watch()
    next(events)
    assert count_sockets() > socket_count
    del handle, events
    gc.collect()
    wait_until_sync(lambda: set(threading.enumerate()) <= threads)
    wait_until_sync(lambda: count_sockets() <= socket_count)


def test_ctrl_c_cancels_only_the_current_call(embedded_engine):
    with SyncClient(embedded_engine(app)) as client:
        cart = client.start(Cart)
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            cart.result()
        signal.signal(signal.SIGINT, previous_handler)
        cart.signal(Cart.close)
        assert cart.result() == []


@pytest.mark.parametrize(
    ("async_class", "sync_class"),
    [(perdure.Client, SyncClient), (perdure.Handle, perdure.SyncHandle)],
)
def test_every_async_method_has_a_blocking_counterpart(async_class, sync_class):
    assert {name for name in vars(async_class) if name[0] != "_"} - {"open"} <= set(
        vars(sync_class)
    )
