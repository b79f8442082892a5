"""Checked by mypy, never run. Each ignore marks a mistake that must stay an error."""

from typing import Any, assert_type

import perdure
from tests.integration.client.app import Cart, Relay, doubling


async def call_async_client(client: perdure.Client) -> None:
    assert_type(await client.run(doubling, 1, id="a"), int)
    assert_type(await client.run(Relay, 1, "a"), str)
    assert_type(await client.run("doubling", 1), Any)
    assert_type(await client.handle("a", workflow=doubling).result(), int)
    cart = await client.start(Cart)
    assert_type(await cart.result(), list[str])
    assert_type(await cart.query(Cart.item, 1), str)
    assert_type(await cart.update(Cart.add, "pen"), int)
    started = await client.start(Cart, update=Cart.add, update_args=["pen"])
    assert_type(await started.get_start_update_result(), int)
    assert_type(await (await client.start(Cart, update="add")).get_start_update_result(), Any)
    await cart.signal(Cart.put, "pen")

    await client.run(doubling, "one")  # type: ignore
    await client.run(doubling)  # type: ignore
    await client.run(doubling, 1, idd="a")  # type: ignore
    await client.start(Relay, "one", 1)  # type: ignore
    await cart.signal(Cart.put, 1)  # type: ignore
    await cart.query(Cart.item, "first")  # type: ignore
    await cart.update(Cart.add)  # type: ignore


def call_sync_client(client: perdure.SyncClient) -> None:
    assert_type(client.run(doubling, 1), int)
    cart = client.start(Cart)
    assert_type(cart.result(), list[str])
    assert_type(cart.update(Cart.add, "pen"), int)
    started = client.start(Cart, update=Cart.add, update_args=["pen"])
    assert_type(started.get_start_update_result(), int)
    assert_type(cart.describe(), perdure.Description)
    assert_type(next(client.list(status="stuck")), perdure.RunInfo)

    client.run(doubling, "one")  # type: ignore
    cart.signal(Cart.put, 1)  # type: ignore
    cart.terminate(reason=1)  # type: ignore
    client.list(state="stuck")  # type: ignore
