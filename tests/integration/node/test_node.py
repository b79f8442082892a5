"""`perdure node` and `perdure.run_node`, on the real servers."""

import os
import subprocess
import sys

import pytest

import perdure
from tests.integration.node import app
from tests.support.polling import wait_until
from tests.support.processes import Processes
from tests.support.proxy import Proxy


@pytest.fixture
def settings(redis_url, amqp_url, namespace):
    return {"redis_url": redis_url, "amqp_url": amqp_url, "namespace": namespace}


@pytest.fixture
def processes(service_env):
    with Processes(service_env) as started:
        yield started


async def wait_for_members(client, count):
    await wait_until(client.workers, f"{count} members", predicate=lambda rows: len(rows) == count)


async def test_only_a_client_in_another_process_uses_the_broker(settings):
    received = bytearray()

    def record_reply(chunk):
        received.extend(chunk)
        return chunk

    with Proxy(settings["amqp_url"], record_reply) as proxy:
        async with (
            perdure.run_node(app, **settings | {"amqp_url": proxy.url}) as client,
            perdure.connect(**settings) as remote_client,
        ):
            assert await client.run(app.list_pids, 3, "local-input") == [os.getpid()] * 3
            assert await remote_client.run(app.list_pids, 3, "remote-input") == [os.getpid()] * 3
    assert received.count(b"local-input") == 0
    assert received.count(b"remote-input") == 1


async def test_a_node_without_a_coordinator_serves_its_own_workflows(settings, processes):
    processes.start("node", app.__name__, "--role", "coordinator")
    async with perdure.run_node(app, roles=("decider", "worker"), **settings) as client:
        assert await client.run(app.list_pids, 2) == [os.getpid()] * 2
        await wait_for_members(client, 2)


async def test_sigterm_drains_the_worker_and_commits_its_result(settings, processes, tmp_path):
    node, path = processes.start("node", app.__name__), tmp_path / "release"
    node.wait_for_log("is ready")
    async with perdure.connect(**settings) as client:
        handle = await client.start(app.wait_in_parallel, str(path), 1)
        await wait_until(lambda: list(tmp_path.iterdir()), "the activity to start")
        node.send_signal(15)
        node.wait_for_log("waiting up to 25 s")
        path.touch()
        assert node.wait() == 0
        async with perdure.run_node(app, **settings):
            assert await handle.result() == [(node.pid, 1)]


async def test_a_blocked_node_loses_its_shards_but_not_its_activity(settings, processes, tmp_path):
    node, path = processes.start("node", app.__name__), tmp_path / "release"
    node.wait_for_log("is ready")
    async with perdure.connect(**settings) as client:
        handle = await client.start(app.block, str(path))
        await wait_until(lambda: list(tmp_path.iterdir()), "the activity to start")
        async with perdure.run_node(app, **settings):
            await handle.pause()  # a write, which needs the shard
            await handle.resume()
            path.touch()
            assert await handle.result() == 1
    assert {child.name for child in tmp_path.iterdir()} == {"release", f"release.{node.pid}"}


async def test_a_node_runs_under_the_hash_seed_that_the_command_prints(settings, processes):
    def run_python(*arguments, **env):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=processes.env | env, text=True).strip()

    processes.start("node", app.__name__).wait_for_log("is ready")
    seed = run_python("-m", "perdure", "hash-seed")
    async with perdure.connect(**settings) as client:
        actual = await client.run(app.hash_text, "text")
    assert actual == int(run_python("-c", "print(hash('text'))", PYTHONHASHSEED=seed))


async def test_run_node_warns_only_of_another_hash_seed(settings, monkeypatch, caplog):
    for seed, has_warning in ("", True), ("7", False), ("7", False), ("8", True):
        caplog.clear()
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        async with perdure.run_node(app, roles="decider", **settings):
            assert ("perdure hash-seed" in caplog.text) == has_warning


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"roles": ()}, ValueError, r"roles must be one or more of .*, got \(\)"),
        ({"roles": ["workers"]}, ValueError, "got \\['workers'\\]"),
        ({"db": "perdure.db"}, perdure.SettingsError, "db has no effect"),
        ({"roles": ["worker"], "shards": 4}, perdure.SettingsError, "shards has no effect"),
        ({"roles": ["decider"], "concurrency": 4}, perdure.SettingsError, "concurrency has no"),
        ({"redis_url": "", "amqp_url": ""}, perdure.SettingsError, "run_node needs redis_url"),
    ],
)
def test_run_node_rejects_keywords_that_cannot_work(settings, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        perdure.run_node(app, **settings | keywords)
