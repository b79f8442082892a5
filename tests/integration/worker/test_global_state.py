"""The effects of the worker's modules on a new interpreter."""

import json
import subprocess
import sys

from tests.support.processes import CHECKOUT

IMPORT_EFFECTS = ("-m", "tests.integration.worker.list_import_effects")


def run_python(*arguments):
    process = subprocess.run(
        [sys.executable, *arguments], cwd=CHECKOUT, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_importing_the_worker_and_telemetry_changes_no_global_state():
    assert json.loads(run_python(*IMPORT_EFFECTS)) == []


def test_the_docs_list_each_patched_method():
    changes = json.loads(run_python(*IMPORT_EFFECTS, "--install"))
    methods = {".".join(name.split(".")[-2:]) for name in changes}
    assert methods == {
        *("Thread.start", "ThreadPoolExecutor.submit", "Popen.__init__", "os.system"),
        *("os.fork", "os.forkpty", "os.posix_spawn", "os.posix_spawnp"),
        *("BaseProcess.start", "ProcessPoolExecutor.__init__", "ProcessPoolExecutor.submit"),
    }
    page = (CHECKOUT / "docs" / "activities.md").read_text()
    assert all(f"{method}`" in page for method in methods)


def test_the_sidecar_does_not_load_the_worker():
    sidecar = "perdure.activity_worker.reporting.sidecar_main"
    modules = run_python("-c", f"import sys, {sidecar}; print(*sys.modules)").split()
    assert {name for name in modules if name.startswith("perdure.activity_worker.")} == {
        "perdure.activity_worker.reporting",
        sidecar,
    }


SHARED_POOL_PROGRAM = """
import asyncio
from concurrent.futures import ThreadPoolExecutor

from perdure import activity
from tests.unit.activity_worker.harness import open_worker

pool = ThreadPoolExecutor(1)

@activity.define
def get_id_in_pool() -> str:
    return pool.submit(activity.info).result().activity_id

async def main():
    async with open_worker(get_id_in_pool) as coordinator:
        ids = [await coordinator.get_result("get_id_in_pool") for _ in range(2)]
    print([*ids, pool.submit(activity.info).result().activity_id])

asyncio.run(main())
"""


def test_a_pool_thread_keeps_no_attempt_when_threads_inherit_their_context():
    output = run_python("-X", "thread_inherit_context=1", "-c", SHARED_POOL_PROGRAM)
    assert output == "['1', '2', '']\n"
