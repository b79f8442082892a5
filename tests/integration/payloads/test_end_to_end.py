"""Payload codecs and blob storage in a running engine."""

import dataclasses

import pytest

import perdure
from perdure import Failure, Graph, activity, workflow
from perdure.shared.module_loader import load_module
from perdure.testing import environment
from tests.support.processes import CHECKOUT

EXAMPLE = CHECKOUT / "examples/encryption/app.py"
CODEC = f"{EXAMPLE}:from_environment"
OLD_KEY, NEW_KEY = "01" * 32, "02" * 32
SECRET = "4111-1111-1111-1111"


@dataclasses.dataclass
class Declined(Failure):
    card: str


@activity.define
async def decline(card: str) -> None:
    activity.heartbeat(card)
    raise Declined(card)


@activity.define
async def double(text: str) -> str:
    return text * 2


@workflow.define
async def double_text(text: str) -> str:
    return await double(text)


@workflow.define
class Checkout:
    note = ""

    async def run(self, card: str) -> None:
        await workflow.wait_until(lambda: bool(self.note))
        await decline(await workflow.run_child(double_text, card))

    @workflow.update
    def annotate(self, note: str) -> str:
        self.note = note
        return note


APP = (decline, double, double_text, Checkout)


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("codec", [None, CODEC], ids=["plain", "encrypted"])
async def test_encryption_leaves_no_user_data_in_any_file(tmp_path, monkeypatch, codec):
    monkeypatch.setenv("PAYLOAD_KEYS", OLD_KEY)
    graph = Graph()
    graph.add("a", "read_card", metadata={"card": SECRET * 100})
    read_card = activity.define(name="read_card")(lambda task: task.metadata["card"])
    settings = {"codec": codec, "blob_url": str(tmp_path / "blobs"), "payload_limit": 1024}
    async with perdure.embedded(APP, read_card, db=str(tmp_path / "db"), **settings) as client:
        handle = await client.start(Checkout, SECRET * 40)
        assert await handle.update(Checkout.annotate, SECRET) == SECRET
        with pytest.raises(perdure.WorkflowFailed, match=SECRET) as raised:
            await handle.result()
        assert raised.value.__cause__ == Declined(SECRET * 80)
        assert await client.run(graph) == {"a": SECRET * 100}
    assert read_all_files(tmp_path / "blobs")
    assert (SECRET.encode() in read_all_files(tmp_path)) == (codec is None)


async def test_old_runs_stay_readable_after_a_key_is_rotated(tmp_path, monkeypatch):
    def open_engine(keys):
        monkeypatch.setenv("PAYLOAD_KEYS", keys)
        return perdure.embedded(EXAMPLE, db=str(tmp_path / "db"), codec=CODEC)

    async with open_engine(OLD_KEY) as client:
        receipt = await client.run(load_module(EXAMPLE).pay, SECRET, id="pay")
    async with open_engine(f"{NEW_KEY},{OLD_KEY}") as client:
        assert await client.handle("pay").result() == receipt == "charged the card ending in 1111"
    async with open_engine(NEW_KEY) as client:
        with pytest.raises(perdure.PayloadError, match="not among the keys"):
            await client.handle("pay").result()


async def test_oversized_result_needs_blobs_which_are_deleted_with_the_run(tmp_path):
    text = "x" * 1_500_000
    async with environment(APP) as env:
        with pytest.raises(perdure.WorkflowFailed, match=r"double .*over the limit of 2,097,152"):
            await env.client.run(double_text, text)
    async with environment(APP, blob_url=str(tmp_path)) as env:
        handle = await env.client.start(double_text, text)
        assert await handle.result() == text * 2
        assert len(read_all_files(tmp_path)) > 3_000_000
        await handle.delete()
    assert read_all_files(tmp_path) == b""
