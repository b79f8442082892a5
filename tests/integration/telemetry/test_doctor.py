import json
import re

import pytest

from perdure import WorkflowStuck
from perdure.shared.storage.stores.redis import RedisStore
from tests.integration.activities.support import wait_for_activity
from tests.integration.telemetry import app
from tests.support.managed_process import find_free_port
from tests.support.servers import RedisServer
from tests.unit.telemetry.support import find_problems


async def test_doctor_reports_only_stuck_runs_and_unserved_tasks(engine):
    async with engine(app) as client:
        await client.run(app.shipping)
        assert (await find_problems(**engine.settings)).keys() <= {"disk"}
        with pytest.raises(WorkflowStuck):
            await client.run(app.buggy)
        await wait_for_activity(await client.start(app.unserved), state="queued")
        problems = await find_problems(**engine.settings)
    assert problems["runs"].message == "stuck runs: 1"
    assert problems["backlog"].message == "no worker serves engrave on queue metal; waiting: 3"


async def test_doctor_gives_fixes_for_a_redis_that_loses_data_or_is_full():
    with RedisServer(appendfsync="everysec") as redis, redis.create_client() as admin:
        settings = {"redis_url": redis.url, "amqp_url": f"amqp://127.0.0.1:{find_free_port()}"}
        problems = await find_problems(**settings)
        assert problems["durability"].status == "problem"
        assert "`appendfsync always`" in problems["durability"].fix
        assert admin.dbsize() == 0
        admin.config_set("maxmemory", 1)
        problems = await find_problems(**settings, accept_data_loss=True)
    assert (problems["durability"].status, problems["memory"].status) == ("warning", "problem")


async def test_doctor_says_when_redis_will_be_full_at_the_present_rate():
    with RedisServer() as redis, redis.create_client() as admin:
        settings = {"redis_url": redis.url, "amqp_url": f"amqp://127.0.0.1:{find_free_port()}"}
        store = await RedisStore.connect(redis.url)
        await store.sample_memory()
        await store.close()
        assert "memory" not in await find_problems(**settings)  # the samples span under a minute

        key = "perdure:default:{catalog}:memory"
        samples = json.loads(admin.hget(key, "memory"))
        [[sample]] = samples.values()
        sample[0] -= 1_800  # its uptime
        admin.hset(key, "memory", json.dumps(samples))
        admin.config_set("maxmemory", "100mb")
        admin.setrange("growth", 20 * 2**20, "x")
        result = (await find_problems(**settings))["memory"]
    hours = re.search(r"an hour over the last 30 min; .* full in ([\d.]+) hours", result.message)
    assert (result.status, float(hours[1])) == ("warning", pytest.approx(1.5, abs=0.3))


def test_the_command_reports_both_servers_and_prints_no_password(processes):
    doctor = processes.start(
        "doctor",
        "--json",
        PERDURE_REDIS_URL=f"redis://:hunter2@127.0.0.1:{find_free_port()}",
        PERDURE_AMQP_URL=f"amqp://app:hunter2@127.0.0.1:{find_free_port()}",
    )
    assert doctor.wait() == 1
    problems = [result for result in json.loads(doctor.log) if result["status"] == "problem"]
    assert [result["check"] for result in problems] == ["redis", "rabbitmq"]
    assert "hunter2" not in doctor.log


async def test_doctor_checks_postgres(postgres_url):
    amqp_url = f"amqp://127.0.0.1:{find_free_port()}"
    problems = await find_problems(store_url=postgres_url, amqp_url=amqp_url, namespace="unused")
    assert problems.keys() == {"store", "rabbitmq"}
    assert problems["store"].message == "this namespace has never been used"
    unsafe_url = f"{postgres_url}?synchronous_commit=off"
    result = (await find_problems(store_url=unsafe_url, amqp_url=amqp_url))["durability"]
    assert (result.status, result.fix) == ("problem", "set `synchronous_commit = on`")
