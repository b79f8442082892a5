"""Runs the Compose file's commands from the wheel, following docs/operations.md."""

import asyncio
import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter

import httpx
import pytest
import yaml

import perdure
from perdure import workflow
from perdure.starter.retention.deletion import archive_run
from tests.integration.deploy import files
from tests.integration.deploy.stack import Image, Stack
from tests.support.managed_process import LOOPBACK
from tests.support.polling import wait_until
from tests.support.processes import CHECKOUT

ORDER = json.loads((CHECKOUT / "examples/order/order.json").read_text())
ROLE_COUNTS = {"coordinator": 1, "decider": 1, "worker": 1}


@workflow.define
class Approval:
    is_approved = False

    async def run(self) -> str:
        await workflow.wait_until(lambda: self.is_approved)
        return "approved"

    @workflow.signal
    def approve(self) -> None:
        self.is_approved = True


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    with Stack(image, tmp_path_factory.mktemp("stack")) as started:
        started.scale_services(redis=1)
        yield started


@pytest.fixture
def running_stack(stack):
    stack.scale_services(redis=1)
    stack.scale_services(**ROLE_COUNTS)
    return stack


def connect_client(stack):
    env = stack.build_environment("coordinator")
    names = "redis_url", "amqp_url", "archive_url"
    return perdure.connect(**{name: env[f"PERDURE_{name.upper()}"] for name in names})


def find_mount_paths(target):
    """Returns the persistent volumes of the container that the command prefix `target` names."""
    name = "redis" if "redis" in target else "coordinator"
    if target.startswith("docker"):
        volumes = files.load_compose_services(dict.fromkeys(files.SECRETS, "unused"))[name][
            "volumes"
        ]
        return {volume.split(":")[1] for volume in volumes}
    if "perdure-restore" not in target:
        pod = files.load_pod_specs()[name]
        return files.list_persistent_mounts(pod, pod["containers"][0])
    pod = yaml.safe_load(files.RESTORE_POD.read_text())["spec"]
    [container] = [item for item in pod["containers"] if f"-c {item['name']} " in target]
    return files.list_persistent_mounts(pod, container)


def run_documented_commands(stack, heading, program, directory):
    """Runs the section's commands that `program` would run in a container, on the stack's volumes.

    Asserts that each names only paths on its container's volumes, as its root is read-only.
    """
    section = files.OPERATIONS_PAGE.read_text().partition(f"## {heading}\n")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    setup = block.partition("# Compose")[0]
    commands = re.findall(rf"^({program} .*?)((?:sh -c|tar) .*[<>].*)", block, re.MULTILINE)
    assert len(commands) == 2
    for target, command in commands:
        variables = dict(re.findall(r"(\w+)='(.*)'", setup))
        expanded = re.sub(r"\$(\w+)", lambda match, values=variables: values[match[1]], command)
        assert set(re.findall(r" (/\w+)", expanded)) == find_mount_paths(target)
        script = setup + command.replace("tar coordinator", "tar")  # Compose's --entrypoint
        script = script.replace("/data", str(stack.volume))
        script = script.replace(" /archive", f" {stack.archive_volume}")
        script = script.replace("redis-cli", f"redis-cli -p {stack.redis_port}")
        env = stack.image.env | stack.build_environment("redis")
        subprocess.run(script, shell=True, cwd=directory, env=env, check=True)


def test_the_broker_passes_its_health_check(stack):
    assert stack.broker.is_healthy()


def test_an_order_runs_from_the_wheel(running_stack):
    [coordinator] = running_stack.running["coordinator"]
    location = coordinator.run_command("python", "-c", "import perdure; print(perdure.__file__)")
    assert location.stdout.startswith(str(running_stack.image.workdir.parent))
    result = coordinator.run_command("perdure", "start", "order", json.dumps(ORDER), "--wait")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["tracking"] == "TRACK-1001"


async def test_scaling_up_and_down_under_load_loses_and_repeats_nothing(running_stack):
    numbers, shipped, stopping = itertools.count(), [], False

    async def run_orders(client):
        while not stopping:
            name = f"scaled-{next(numbers)}"
            shipment = await client.run("order", ORDER | {"id": name}, id=name)
            assert shipment["tracking"] == f"TRACK-{name}"
            shipped.append(name)
            await asyncio.sleep(0.02)

    async def scale_under_load(**counts):
        await asyncio.to_thread(running_stack.scale_services, **counts)
        min_shipped_count, workers = len(shipped) + 50, running_stack.running["worker"]
        await wait_until(lambda: len(shipped) >= min_shipped_count, "50 more orders to ship")
        await wait_until(
            lambda: all("TRACK-scaled" in worker.log for worker in workers),
            "every worker to ship an order",
        )

    async with (
        connect_client(running_stack) as client,
        asyncio.timeout(90),
        asyncio.TaskGroup() as group,
    ):
        for _ in range(10):
            group.create_task(run_orders(client))
        await scale_under_load(**ROLE_COUNTS)
        await scale_under_load(coordinator=2, decider=3, worker=3)
        await scale_under_load(**ROLE_COUNTS)
        stopping = True
    logs = "".join(worker.log for worker in running_stack.all_containers["worker"])
    assert Counter(re.findall(r"TRACK-(scaled-\d+)", logs)) == Counter(shipped)


def test_a_node_runs_an_order_in_place_of_the_three_services(stack):
    stack.scale_services(node=1, worker=0, decider=0, coordinator=0)
    [node] = stack.running["node"]
    result = node.run_command("perdure", "start", "order", json.dumps(ORDER), "--wait")
    stack.scale_services(node=0)
    assert json.loads(result.stdout)["tracking"] == "TRACK-1001"


def test_the_console_needs_its_token(running_stack):
    running_stack.scale_services(console=1)
    url = f"http://{LOOPBACK}:{running_stack.running['console'][0].ports['8080']}/api/runs"
    headers = {"Authorization": f"Bearer {running_stack.variables['PERDURE_TOKEN']}"}
    with httpx.Client(trust_env=False) as http:
        assert http.get(url).status_code == 401
        assert http.get(url, headers=headers).status_code == 200
    running_stack.scale_services(console=0)


@pytest.mark.parametrize("program", ["docker", "kubectl"])
async def test_a_restore_resumes_from_the_backup(running_stack, tmp_path, program):
    def scale_in_thread(**counts):
        return asyncio.to_thread(running_stack.scale_services, **counts)

    archived_id, closed_id, open_id, later_id = (f"{program}-{number}" for number in range(4))
    async with connect_client(running_stack) as client:
        await client.run("order", ORDER, id=archived_id)
        await archive_run(client.session, await client.reader.get_run(archived_id))
        await client.run("order", ORDER, id=closed_id)
        await scale_in_thread(worker=0)
        await client.start("order", ORDER | {"id": "open"}, id=open_id)
        config_set = "redis-cli", "-p", running_stack.redis_port, "CONFIG", "SET"
        running_stack.running["redis"][0].run_command(*config_set, "repl-diskless-sync-delay", "0")
        run_documented_commands(running_stack, "Back up", program, tmp_path)
        assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0, 0]
        await client.handle(open_id).terminate()
        await client.start("order", ORDER, id=later_id)

    await scale_in_thread(decider=0, coordinator=0, redis=0)
    shutil.rmtree(running_stack.archive_volume / "default")
    run_documented_commands(running_stack, "Restore", program, tmp_path)
    await scale_in_thread(redis=1)
    await scale_in_thread(**ROLE_COUNTS)

    async with connect_client(running_stack) as client:
        assert (await client.handle(archived_id).describe()).archived
        for workflow_id in archived_id, closed_id:
            assert (await client.handle(workflow_id).result())["tracking"] == "TRACK-1001"
        assert (await client.handle(open_id).result())["tracking"] == "TRACK-open"
        with pytest.raises(perdure.WorkflowNotFound):
            await client.handle(later_id).describe()


async def test_a_running_embedded_engine_can_be_backed_up(tmp_path):
    async with perdure.embedded(Approval, db=str(tmp_path / "perdure.db")) as client:
        await client.start(Approval, id="approval")
        [command] = re.findall(
            r".*python -m sqlite3 .*", (CHECKOUT / "docs/embedded.md").read_text()
        )
        command = command.replace("python", shlex.quote(sys.executable))
        subprocess.run(command, shell=True, cwd=tmp_path, check=True, umask=0o022)
        assert (tmp_path / "backup.db").stat().st_mode & 0o077 == 0
        await client.handle("approval").terminate()
    async with perdure.embedded(Approval, db=str(tmp_path / "backup.db")) as client:
        await client.handle("approval").signal(Approval.approve)
        assert await client.handle("approval").result() == "approved"
