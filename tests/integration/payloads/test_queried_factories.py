"""A query of a run whose input lacks a field with a default factory, which a deploy has added."""

from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

import perdure
from perdure import workflow


class Cart(BaseModel):
    name: str


class CartWithKey(Cart):
    key: UUID = Field(default_factory=uuid4)


def define_shop(cart_type):
    @workflow.define(name="shop")
    class Shop:
        async def run(self, cart: cart_type) -> None:
            self.cart = cart
            await workflow.wait_until(lambda: False)

        @workflow.query
        def get_key(self) -> str:
            return str(getattr(self.cart, "key", ""))

    return Shop


@pytest.fixture
async def db(tmp_path):
    path = str(tmp_path / "perdure.db")
    async with perdure.embedded(shop := define_shop(Cart), db=path) as client:
        handle = await client.start(shop, Cart(name="a"), id="shop")
        assert await handle.query("get_key") == ""
    return path


async def test_a_queried_value_survives_a_restart_and_costs_one_decision(db):
    keys, history_lengths = set(), set()
    for _ in range(2):
        async with perdure.embedded(define_shop(CartWithKey), db=db) as client:
            for _ in range(2):
                keys.add(UUID(await client.handle("shop").query("get_key")))
                history_lengths.add(len(await client.handle("shop").history()))
    assert len(keys) == len(history_lengths) == 1


@pytest.mark.parametrize("action", ["pause", "terminate"])
async def test_a_run_that_cannot_decide_still_answers(db, action):
    async with perdure.embedded(define_shop(CartWithKey), db=db) as client:
        await getattr(client.handle("shop"), action)()
        assert UUID(await client.handle("shop").query("get_key"))
