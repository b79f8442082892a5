"""An activity whose stored input lacks a field with a default factory."""

import os
from pathlib import Path
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from perdure import Failure, Retry, WorkflowFailed, activity, workflow
from perdure.shared.protocol import events
from tests.support.checkers.histories import find_duplicate_step_events

RETRY = Retry(initial=0.001, attempts=3)


class RandomizedCodec:
    """Like encryption, it never gives the same output twice."""

    def encode(self, data):
        return os.urandom(8) + data[::-1]

    def decode(self, data):
        return data[8:][::-1]


class Charge(BaseModel):
    log_path: str
    key: UUID = Field(default_factory=uuid4)


class SecretCharge(Charge):
    card: SecretStr


def record_key(charge):
    """Raises until the file has three keys, or while the file has a sibling named "declined"."""
    path = Path(charge.log_path)
    with path.open("a") as file:
        print(charge.key, activity.info().attempt, file=file)
    if path.with_name("declined").exists():
        raise Failure("declined")
    if len(read_attempts(path)) < 3:
        raise OSError("the response was lost")


def read_attempts(path):
    return [tuple(line.split()) for line in path.read_text().splitlines()]


@activity.define(retry=RETRY)
async def charge_in_task(charge: Charge) -> None:
    record_key(charge)


@activity.define(retry=RETRY)
def charge_in_thread(charge: Charge) -> None:
    record_key(charge)


@activity.define(retry=RETRY, process=True)
def charge_in_subprocess(charge: Charge) -> None:
    record_key(charge)


@activity.define(retry=RETRY)
async def charge_secret(charge: SecretCharge) -> None:
    record_key(charge)


@activity.define(idempotent=False)
async def charge_once(charge: Charge) -> UUID:
    return charge.key


@workflow.define
async def pay(activity_name: str, fields: dict) -> object:
    """Writes the input as a build without the field would."""
    return await activity.named(activity_name, retry=RETRY)(fields)


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "attempts"


@pytest.mark.parametrize(
    ("activity_name", "codec"),
    [
        ("charge_in_task", None),
        ("charge_in_thread", f"{__name__}:RandomizedCodec"),
        ("charge_in_subprocess", None),
    ],
)
async def test_every_attempt_gets_the_same_value(embedded_engine, log_path, activity_name, codec):
    async with embedded_engine(__name__, codec=codec) as client:
        handle = await client.start(pay, activity_name, {"log_path": str(log_path)})
        await handle.result()
    keys, attempts = zip(*read_attempts(log_path), strict=True)
    assert len(set(keys)) == 1
    assert attempts == ("1", "2", "3")


async def test_a_retry_and_a_fork_keep_the_value(embedded_engine, log_path):
    log_path.with_name("declined").touch()
    async with embedded_engine(__name__) as client:
        source = await client.start(pay, "charge_in_task", {"log_path": str(log_path)})
        with pytest.raises(WorkflowFailed):
            await source.result()
        history = await source.history()
        scheduled = next(event for event in history if type(event) is events.ActivityTaskScheduled)
        fork = await source.fork(scheduled.id)
        with pytest.raises(WorkflowFailed):
            await fork.result()
        log_path.with_name("declined").unlink()
        for handle in source, fork:
            retried = await handle.retry()
            await retried.result()
            assert not list(find_duplicate_step_events(await retried.history()))
    keys = [key for key, _ in read_attempts(log_path)]
    assert keys == keys[:1] * 4


async def test_an_at_most_once_activity_still_runs(embedded_engine):
    async with embedded_engine(__name__) as client:
        assert await client.run(pay, "charge_once", {"log_path": ""})


async def test_only_an_incomplete_input_is_stored_again(embedded_engine):
    async with embedded_engine(__name__) as client:
        handle = await client.start(charge_once, Charge(log_path=""))
        await handle.result()
        history = await handle.history()
    assert [event.input for event in history if type(event) is events.ActivityTaskStarted] == [None]


async def test_a_value_that_cannot_be_stored_is_used_only_once(embedded_engine, log_path):
    async with embedded_engine(__name__) as client:
        handle = await client.start(pay, "charge_secret", {"log_path": str(log_path), "card": "1"})
        with pytest.raises(WorkflowFailed, match="charge_secret lacks key"):
            await handle.result()
        with pytest.raises(WorkflowFailed, match="charge_secret lacks key"):
            await (await handle.retry()).result()
    assert len(read_attempts(log_path)) == 1
