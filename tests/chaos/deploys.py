"""Scenarios that change the code of a cluster under load: the app's, and Perdure's own."""

import asyncio
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
import uuid
from functools import partial
from pathlib import Path

from tests.chaos import faults
from tests.chaos.cluster import ROLES, open_cluster
from tests.chaos.fault_sequences import run_fault_sequence, sample_faults
from tests.support.checkers import workloads
from tests.support.managed_process import ManagedProcess
from tests.support.polling import wait_until
from tests.support.processes import CHECKOUT, Processes
from tests.support.releases import workloads as release_workloads

FIRST_RELEASE_COMMIT = "1c777a8"
WORKFLOWS_PER_STEP = 30


async def run_deploys(store_url, amqp_url, random, fault_count=36, **options):
    """Switches deciders and workers between two releases, among crashes and pauses."""

    async def switch_build(node, build_id, duration_s):
        async with node.suspend_supervision() as process:
            await asyncio.to_thread(process.stop, 60)
            node.build_id = build_id

    async with open_cluster(store_url, amqp_url) as cluster:
        switches = {
            (node.name, build_id): faults.Fault(
                f"deploy {build_id} on {node.name}", node, partial(switch_build, node, build_id)
            )
            for node in cluster.list_nodes("decider") + cluster.list_nodes("worker")
            for build_id in "12"
        }
        candidates = [*switches.values()] * 2 + faults.list_process_faults(cluster)
        # The last round leaves both builds live, because a run may need either.
        last_round = [("decider-1", "1"), ("decider-2", "2"), ("worker-2", "2")]
        sequence = [switches["decider-1", "2"], *sample_faults(candidates, fault_count - 1, random)]
        return await run_fault_sequence(
            cluster,
            [*sequence, *map(switches.get, last_round)],
            random,
            candidates=workloads.WORKLOADS + release_workloads.WORKLOADS * 8,
            **{"minimal_count": 20, "mixed_count": 200} | options,
        )


def has_first_release():
    command = ["git", "cat-file", "-e", FIRST_RELEASE_COMMIT]
    return (
        shutil.which("git")
        and subprocess.run(command, cwd=CHECKOUT, capture_output=True).returncode == 0
    )


async def run_upgrade(redis_url, amqp_url, random):
    """Replaces each process of release 0.1.0 in the documented order, while its client runs."""
    env = {"PERDURE_REDIS_URL": redis_url, "PERDURE_AMQP_URL": amqp_url}
    env["PERDURE_NAMESPACE"] = f"upgrade-{uuid.uuid4().hex[:12]}"
    with (
        tempfile.TemporaryDirectory() as name,
        Processes(env, directory := Path(name)) as processes,
    ):
        command = ["git", "archive", FIRST_RELEASE_COMMIT, "perdure"]
        with tarfile.open(
            fileobj=io.BytesIO(subprocess.check_output(command, cwd=CHECKOUT))
        ) as tar:
            tar.extractall(old_source := directory / "old", filter="data")
        shutil.copy(Path(__file__).with_name("upgrade_app.py"), directory)

        async def start_role(role, source):
            apps = () if role == "coordinator" else ("upgrade_app.py",)
            process = processes.start(role, *apps, PYTHONPATH=str(source))
            await wait_until(lambda: "is ready in namespace" in process.log, f"a {role}")
            return process

        def start_client(source):
            log_path, client_env = directory / f"{source.name}.log", {"PYTHONPATH": str(source)}
            command = [sys.executable, "upgrade_app.py"]
            return ManagedProcess(command, log_path, env=processes.env | client_env, cwd=directory)

        async def wait_for_progress(client):
            count = client.log.count("finished") + WORKFLOWS_PER_STEP
            await wait_until(lambda: client.log.count("finished") >= count or client.returncode)
            assert client.returncode is None, client.log[-3_000:]

        command = [sys.executable, "-c", "import perdure; print(perdure.__file__)"]
        old_env = processes.env | {"PYTHONPATH": str(old_source)}
        assert bytes(old_source) in subprocess.check_output(command, env=old_env, cwd=directory)
        roles = sorted(ROLES * 2)
        old_processes = await asyncio.gather(*(start_role(role, old_source) for role in roles))
        with start_client(old_source) as old_client:
            for role, old_process in zip(roles, old_processes, strict=True):
                await wait_for_progress(old_client)
                await start_role(role, CHECKOUT)
                await wait_for_progress(old_client)
                assert await asyncio.to_thread(old_process.stop, 60) == 0
            with start_client(CHECKOUT) as new_client:
                await wait_for_progress(new_client)
                for client in old_client, new_client:
                    assert await asyncio.to_thread(client.stop, 60) == 0, client.log[-3_000:]
        logs = "".join(process.log for process in processes.started_processes)
        assert not [text for text in ("Traceback", "undecodable", "is stuck") if text in logs]
        return {"orders": (old_client.log + new_client.log).count("finished")}
