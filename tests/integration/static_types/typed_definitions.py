"""Checked by mypy, never run. Exactly the marked lines must have a type error."""

from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any, assert_type

import perdure
from perdure import Graph, GraphTask, Retry, activity, workflow


@activity.define(timeout=30, retry=Retry(attempts=5))
async def charge(cents: int, *, note: str = "") -> str:
    return note


@activity.define
def weigh(task: GraphTask) -> float:
    return 1.0


@activity.define
async def label(text: Any) -> dict[str, Any]:
    return {}


@workflow.define
async def checkout(cents: int, rush: bool = False) -> str:
    assert_type(await charge(cents, note="pens"), str)
    assert_type(await weigh.with_options(priority=5)(GraphTask("a")), float)
    assert_type(await activity.named("remote", returns=bytes)(1, two=2), bytes)
    assert_type(await workflow.run_child(Cart, "ada", id="cart"), list[str])
    assert_type(await workflow.run_child(Graph()), dict[str, Any])
    assert_type(await label(1), dict[str, Any])
    await charge("5")  # expected error
    await charge(5, notes="")  # expected error
    await charge.with_options(priority=1)()  # expected error
    charge.with_options(timeuot=1)  # expected error
    await workflow.run_child(Cart, 5)  # expected error
    await workflow.start_child(checkout, "5")  # expected error
    return await weigh(GraphTask("a"))  # expected error


@workflow.define(name="cart")
class Cart:
    async def run(self, owner: str, size: int = 0) -> list[str]:
        return [owner]

    @workflow.signal
    def close(self, reason: str) -> None: ...

    @workflow.query(name="size")
    def size(self) -> int:
        return 0

    @workflow.update
    async def add(self, item: str) -> int:
        return 1

    @add.validator
    def _check_add(self, item: str) -> None: ...

    @workflow.update(name="take")
    def remove(self, item: str, count: int = 1) -> bool:
        return True

    async def call_own_handlers(self) -> None:
        assert_type(await self.add("pen"), int)
        assert_type(self.remove("pen"), bool)
        await self.add(5)  # expected error


async def call_client(client: perdure.Client) -> None:
    assert_type(await client.run(checkout, 5), str)
    assert_type(await client.run(checkout, 5, True, id="order-1"), str)
    assert_type(await client.run(Graph()), dict[str, Any])
    handle = await client.start(Cart, "ada")
    assert_type(await handle.result(), list[str])
    assert_type(await client.handle("a", workflow=checkout).result(), str)
    assert_type(await handle.query(Cart.size), int)
    assert_type(await handle.update(Cart.add, "pen"), int)
    assert_type(await handle.update(Cart.remove, "pen"), bool)
    assert_type(await handle.update(Cart.remove, "pen", 2), bool)
    await handle.signal(Cart.close, "done", id="event-1")
    assert_type(await (await handle.start_update(Cart.add, "pen", id="event-2")).result(), int)
    assert_type(await client.run(charge, 5, limit=perdure.Limit("cards", rate=1)), str)
    assert_type(await (await client.start(weigh, GraphTask("a"))).result(), float)
    await client.start(charge, "5")  # expected error
    await handle.start_update(Cart.add, 5)  # expected error
    await client.run(checkout, "5")  # expected error
    await client.run(checkout)  # expected error
    await client.start(Cart, 5)  # expected error
    await handle.signal(Cart.close)  # expected error
    await handle.query(Cart.size, 1)  # expected error
    await handle.update(Cart.add, 5)  # expected error
    Graph().add("a", weigh)
    Graph().add("a", charge)  # expected error
    perdure.conect()  # expected error


tenant_id = perdure.propagate_context(ContextVar[str]("tenant_id"))


@activity.resource
async def open_counts() -> AsyncIterator[list[int]]:
    yield []


@activity.resource
def open_name() -> Iterator[str]:
    yield ""


class Inspector(perdure.Interceptor):
    async def intercept_activity(
        self, call: perdure.ActivityCall, proceed: perdure.Proceed[perdure.ActivityCall]
    ) -> Any:
        assert_type(tenant_id.get(), str)
        assert_type(call.info.attempt, int)
        assert_type(activity.get_resource(open_counts), list[int])
        assert_type(activity.get_resource(open_name), str)
        assert_type(await activity.get_client().run(checkout, 5), str)
        assert_type(activity.get_sync_client().run(checkout, 5), str)
        activity.get_resource(charge)  # expected error
        return await proceed(call.args)  # expected error

    async def intercept_workflow(self, call: perdure.WorkflowCall, proceed: Any) -> Any:
        return call.info.attempt  # expected error
