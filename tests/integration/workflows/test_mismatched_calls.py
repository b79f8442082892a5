"""Usage errors that would otherwise return another workflow's result, or lose its signals."""

import asyncio

import pytest

from perdure import AlreadyStarted, WorkflowCancelled, testing, workflow


@workflow.define
class Checkout:
    async def run(self) -> None:
        await workflow.wait_until(lambda: False)

    @workflow.signal
    def add_comment(self) -> None: ...

    @workflow.update
    async def cancel_itself(self) -> None:
        raise asyncio.CancelledError


@workflow.define
class Refund(Checkout):
    pass


@pytest.mark.parametrize("options", [{"if_exists": "attach"}, {"signal": Refund.add_comment}])
async def test_a_start_does_not_join_a_workflow_of_another_type(options):
    async with testing.environment(Checkout, Refund) as env:
        await env.client.start(Checkout, id="order-1")
        with pytest.raises(AlreadyStarted, match="of type Checkout"):
            await env.client.start(Refund, id="order-1", **options)
        assert (await env.client.start(Checkout, id="order-1", **options)).id == "order-1"


def test_an_override_of_a_handler_must_be_marked():
    class Express(Checkout):
        def add_comment(self) -> None: ...

    with pytest.raises(TypeError, match=r"needs @workflow\.signal"):
        workflow.define(Express)


async def test_a_cancelled_update_does_not_cancel_its_caller():
    async with testing.environment(Checkout) as env:
        handle = await env.client.start(Checkout)
        with pytest.raises(WorkflowCancelled, match="update cancel_itself"):
            await handle.update(Checkout.cancel_itself)
