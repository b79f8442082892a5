"""Users' validators in a running engine: on results sent by token, and on stored values."""

import asyncio
import dataclasses
from typing import Annotated

import pytest
from pydantic import AfterValidator

import perdure
from perdure import PayloadError, activity, workflow
from tests.support.polling import wait_until

COUPONS, TOKENS = set(), []


def check_coupon(code):
    if code not in COUPONS:
        raise ValueError("unknown coupon")
    return code


@dataclasses.dataclass
class Voucher:
    code: Annotated[str, AfterValidator(check_coupon)]


@activity.define
async def request_voucher(is_deferred: bool) -> Voucher:
    TOKENS.append(activity.info().token)
    if not is_deferred:
        await asyncio.Event().wait()
    activity.complete_later()


@workflow.define
async def await_voucher(is_deferred: bool) -> str:
    return (await request_voucher(is_deferred)).code


@activity.define
async def redeem(voucher: Voucher) -> Voucher:
    COUPONS.clear()
    return voucher


@workflow.define
async def redeem_twice(voucher: Voucher) -> Voucher:
    return await redeem(await redeem(voucher))


class ReversingCodec:
    def encode(self, data):
        return data[::-1]

    decode = encode


@pytest.fixture(autouse=True)
def reset_state():
    COUPONS.add("SPRING")
    TOKENS.clear()


async def start_waiting_run(client, is_deferred):
    handle = await client.start(await_voucher, is_deferred, id="voucher")
    await wait_until(
        handle.describe,
        predicate=lambda run: TOKENS and (not is_deferred or "by token" in run.waiting_for[0]),
    )
    return handle


@pytest.mark.parametrize("codec", [None, f"{__name__}:ReversingCodec"])
@pytest.mark.parametrize("is_deferred", [False, True])
async def test_validators_reject_a_result_and_the_token_stays_valid(tmp_path, is_deferred, codec):
    database = tmp_path / "perdure.db"
    async with perdure.embedded(await_voucher, request_voucher, db=database, codec=codec) as client:
        handle = await start_waiting_run(client, is_deferred)
        for result in {"code": "WINTER"}, Voucher("WINTER"):
            with pytest.raises(PayloadError, match="at code, is not valid: unknown coupon"):
                await client.complete_activity(TOKENS[0], result)
        await client.complete_activity(TOKENS[0], {"code": "SPRING"})
        assert await handle.result() == "SPRING"


async def test_result_with_validators_needs_a_worker(tmp_path):
    database = tmp_path / "perdure.db"
    async with perdure.embedded(await_voucher, request_voucher, db=database) as client:
        await start_waiting_run(client, is_deferred=True)
    async with perdure.connect(db=database, patience=1) as client:
        with pytest.raises(perdure.Unavailable, match="no worker answered"):
            await client.complete_activity(TOKENS[0], {"code": "SPRING"})
    async with perdure.embedded(await_voucher, request_voucher, db=database) as client:
        await client.complete_activity(TOKENS[0], {"code": "SPRING"})
        assert await client.handle("voucher").result() == "SPRING"


async def test_every_role_accepts_a_value_that_was_valid_at_the_start(engine):
    voucher = Voucher("SPRING")
    async with engine([redeem_twice, redeem]) as client:
        assert await client.run(redeem_twice, voucher) == voucher
        with pytest.raises(PayloadError, match="unknown coupon"):
            await client.run(redeem_twice, voucher)
