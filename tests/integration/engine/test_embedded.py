import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

import perdure
from perdure.coordinator import Coordinator
from tests.integration.client import app
from tests.integration.client.app import Cart
from tests.integration.engine import recording_app
from tests.support.managed_process import ManagedProcess
from tests.support.polling import wait_until


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PERDURE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "engine.db"


@pytest.fixture
def leader_process(db):
    with ManagedProcess(
        [sys.executable, "-m", recording_app.__name__, str(db)], db.with_suffix(".log")
    ) as process:
        process.wait_for_log("ready")
        yield process


def read_steps(directory):
    log = directory / "steps.log"
    return log.read_text().split() if log.exists() else []


async def test_a_killed_engine_resumes_without_repeating_finished_steps(
    leader_process, db, tmp_path
):
    (tmp_path / "block-b").touch()
    async with perdure.connect(db=db) as client:
        await client.start(recording_app.run_three_steps, str(tmp_path), id="job")
    await wait_until(lambda: "b" in read_steps(tmp_path))
    leader_process.kill()
    (tmp_path / "block-b").unlink()
    async with perdure.embedded(recording_app, db=db) as client:
        assert await client.handle("job").result() == ["a", "b", "c"]
    assert read_steps(tmp_path) == ["a", "b", "b", "c"]


async def test_a_follower_takes_over_and_keeps_its_running_activity(leader_process, db, tmp_path):
    (tmp_path / "block-a").touch()
    async with perdure.embedded(recording_app, db=db, queues=["follower"]) as client:
        handle = await client.start(
            recording_app.run_step_on_follower, str(tmp_path), queue="follower"
        )
        await wait_until(lambda: read_steps(tmp_path))
        leader_process.kill()
        await handle.retry_now()  # returns once this process is the leader
        (tmp_path / "block-a").unlink()
        assert await handle.result() == "a"
    assert read_steps(tmp_path) == ["a"]


async def test_a_followers_sidecar_reports_for_it_and_interrupts_a_blocking_activity(
    leader_process, db
):
    @perdure.activity.define(queue="follower", timeout=0.1, idempotent=False)
    async def block_the_loop() -> None:
        time.sleep(60)

    @perdure.workflow.define
    async def call_blocking_activity() -> None:
        await block_the_loop()

    definitions = block_the_loop, call_blocking_activity
    async with perdure.embedded(*definitions, db=db, queues=["follower"]) as client:
        handle = await client.start(call_blocking_activity, queue="follower")
        with pytest.raises(perdure.WorkflowFailed, match="ran past its timeout"):
            await handle.result(timeout=50)


async def test_a_forked_child_of_a_killed_leader_blocks_no_follower(leader_process, db):
    async with perdure.embedded(app, db=db) as first, perdure.embedded(app, db=db) as second:
        db.with_name("fork").touch()
        log = db.with_suffix(".log")
        match = await wait_until(lambda: re.search(r"forked (\d+)\n", log.read_text()))
        try:
            os.kill(psutil.Process(int(match[1])).ppid(), signal.SIGKILL)
            # One takes over the lock. The other must notice that its connection has closed.
            assert [await client.run(app.doubling, 2) for client in (first, second)] == [4, 4]
        finally:
            os.kill(int(match[1]), signal.SIGKILL)


async def test_engines_that_start_together_share_the_file(db):
    async def run(number):
        async with perdure.embedded(app, db=db) as client:
            return await client.run(app.doubling, number)

    assert await asyncio.gather(*map(run, range(4))) == [0, 2, 4, 6]


async def test_connect_never_creates_the_file(db):
    with pytest.raises(perdure.Unavailable, match="no Perdure database"):
        async with perdure.connect(db=db):
            pass
    with pytest.raises(perdure.Unavailable, match="no Perdure database"):
        perdure.connect_sync(db=db)
    assert list(db.parent.iterdir()) == []


async def test_a_client_without_an_engine_reads_and_writes_the_file(db, caplog):
    async with perdure.embedded(app, db=db) as client:
        await client.run(app.doubling, 4, id="done")
    async with perdure.connect(db=db) as client:
        assert await client.handle("done").result() == 8
        cart = await client.start(Cart, id="cart")
        await asyncio.gather(*(cart.signal(Cart.put, item) for item in "abc"))
        await cart.signal(Cart.close)
        assert "none is running" in (await cart.describe()).waiting_for[0]
        assert [queue.name for queue in await client.queues()] == ["Cart"]

        result = asyncio.create_task(cart.result())
        await wait_until(lambda: "no engine is running" in caplog.text)
        async with perdure.embedded(app, db=db) as engine_client:
            assert await result == ["a", "b", "c"]
            assert await engine_client.run(app.doubling, 1) == 2
            assert await client.run(app.doubling, 2) == 4
        await client.start(Cart)


async def test_a_client_is_the_leader_only_during_a_write(db, monkeypatch):
    async with perdure.embedded(app, db=db):
        pass
    started_coordinators, start = [], Coordinator.start

    async def record_start(coordinator):
        started_coordinators.append(coordinator)
        await start(coordinator)

    monkeypatch.setattr(Coordinator, "start", record_start)
    async with perdure.connect(db=db) as client:
        assert not started_coordinators
        cart = await client.start(Cart)
        assert not db.with_name("engine.db.sock").exists()
        assert (await cart.describe()).status == "running"
        assert len(started_coordinators) == 1


def test_importing_connect_loads_no_role_and_no_pydantic():
    script = "import sys; from perdure import connect; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    slow_modules = {"perdure.coordinator", "perdure.decider", "perdure.activity_worker", "pydantic"}
    assert "perdure.engine" in modules
    assert slow_modules.isdisjoint(modules)


async def test_embedded_ignores_the_services_urls(db, monkeypatch):
    monkeypatch.setenv("PERDURE_REDIS_URL", "not used")
    async with perdure.embedded(app, db=db) as client:
        assert await client.run(app.doubling, 1) == 2


async def test_a_file_of_another_format_is_rejected_and_unchanged(db):
    db.write_text("my notes, " * 100)
    with pytest.raises(perdure.Unavailable, match=r"engine\.db"):
        async with perdure.embedded(app, db=db):
            pass
    assert db.read_text() == "my notes, " * 100


async def test_an_exception_releases_the_file_and_ends_every_task(db):
    initial_tasks = asyncio.all_tasks()
    with contextlib.suppress(KeyError):
        async with perdure.embedded(app, db=db) as client:
            handle = await client.start(app.busy)
            await wait_until(handle.describe, predicate=lambda run: "25%" in str(run.waiting_for))
            raise KeyError
    await wait_until(lambda: asyncio.all_tasks() == initial_tasks)
    assert not db.with_name("engine.db.sock").exists()
