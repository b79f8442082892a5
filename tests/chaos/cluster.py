"""Runs the roles as processes, and restarts each one that exits, as an orchestrator would."""

import asyncio
import contextlib
import itertools
import os
import re
import shutil
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import perdure
from perdure.shared.protocol.keys import compute_shard_index
from tests.chaos import app
from tests.support.checkers import operation_log
from tests.support.polling import wait_until
from tests.support.processes import Processes
from tests.support.proxy import Proxy
from tests.support.releases import RELEASES

APPS = ("tests.support.checkers.app", "tests.support.checkers.streams", "tests.chaos.app")
ROLE_ARGUMENTS = {"coordinator": (), "decider": APPS, "worker": (*APPS, "--concurrency", 200)}
ROLES = tuple(ROLE_ARGUMENTS)
ROLE_ARGUMENTS["node"] = ROLE_ARGUMENTS["worker"]  # `perdure node`, which runs all three
CLIENT_TIMEOUT_S = 600  # longer than any outage
STALL_TIMEOUT_S = 90  # much longer than any recovery, even on a loaded machine
OPERATION_LOG_NAME = "operations.jsonl"


@contextlib.contextmanager
def create_log_directory():
    """Yields a directory with a new current operation log. It is kept if the block raises."""
    directory, previous_log = Path(tempfile.mkdtemp(prefix="perdure-chaos-")), operation_log.current
    operation_log.current = operation_log.FileOperationLog(directory / OPERATION_LOG_NAME)
    message = f"The process logs and the operation log are in {directory}"
    try:
        yield directory
    except BaseException as error:
        error.add_note(message)
        raise
    finally:
        operation_log.current = previous_log
    if os.environ.get("CHAOS_KEEP_LOGS"):
        print(message)
    else:
        shutil.rmtree(directory)


def _build_env(settings):
    return {f"PERDURE_{name.upper()}": value for name, value in settings.items()}


class Node:
    """A named instance of a role, such as "worker-1", whose process is replaced when it exits."""

    def __init__(self, processes, role, name, urls):
        self.role, self.name = role, name
        self.is_supervised = True
        self.build_id = "1"  # the release that its next process runs
        self._processes = processes
        self._env = _build_env({"name": name, **urls})
        self.start()

    def start(self):
        arguments = ROLE_ARGUMENTS[self.role]
        if self.role != "coordinator":
            arguments = (RELEASES[self.build_id].__name__, *arguments, "--build-id", self.build_id)
        self.process = self._processes.start(self.role, *arguments, **self._env)

    @property
    def has_started(self):
        return "is ready in namespace" in self.process.log

    async def wait_until_ready(self):
        await wait_until(
            lambda: self.process.returncode is None and self.has_started,
            f"{self.name} to be ready",
            STALL_TIMEOUT_S,
        )

    @contextlib.asynccontextmanager
    async def suspend_supervision(self):
        """Yields the process for the block to stop or kill, and replaces it after the block."""
        await self.wait_until_ready()
        self.is_supervised = False
        yield self.process
        self.process.kill()
        self.start()
        self.is_supervised = True
        await self.wait_until_ready()


class Cluster:
    def __init__(self, log_directory, processes, settings):
        self.log_directory = log_directory
        self.processes = processes
        self.settings = settings
        self.nodes = []
        self.proxies = {}  # by (node name or "client", name of the server's URL setting)
        self.crashes = []  # describes each process that started and then exited unexpectedly
        self.client = None
        self._probe_numbers = itertools.count()

    def list_nodes(self, role):
        return [node for node in self.nodes if node.role == role]

    async def add_nodes(self, *roles):
        for role in roles:
            name = f"{role}-{len(self.list_nodes(role)) + 1}"
            self.nodes.append(Node(self.processes, role, name, self.get_proxy_urls(name)))
        await asyncio.gather(*(node.wait_until_ready() for node in self.nodes))

    def get_proxy_urls(self, name):
        return {key: proxy.url for (owner, key), proxy in self.proxies.items() if owner == name}

    async def probe_shards(self):
        """Runs one workflow on every shard, and returns the elapsed seconds."""
        started_s, shard_count = time.monotonic(), await self.client.reader.get_shard_count()
        ids = {}  # by shard index
        while len(ids) < shard_count:
            id = f"probe-{next(self._probe_numbers)}"
            ids[compute_shard_index(id, shard_count)] = id
        tasks = {asyncio.create_task(self.client.run(app.probe, id=id)): id for id in ids.values()}
        done, pending = await asyncio.wait(tasks, timeout=STALL_TIMEOUT_S)
        assert not pending, f"{sorted(map(tasks.get, pending))} took over {STALL_TIMEOUT_S} s"
        assert [task.result() for task in done] == [1] * shard_count
        return time.monotonic() - started_s

    def count_log_matches(self, pattern):
        logs = (process.log for process in self.processes.started_processes)
        return Counter(match for log in logs for match in re.findall(pattern, log))

    def copy_logs(self):
        for process in self.processes.started_processes:
            shutil.copy(process.log_path, self.log_directory)

    async def supervise_nodes(self):
        while True:
            await asyncio.sleep(0.2)
            for node in self.nodes:
                if node.is_supervised and (status := node.process.returncode) is not None:
                    # A process that cannot start during an outage exits, which is not a crash.
                    if node.has_started:
                        self.crashes.append(f"{node.name} exited with status {status}")
                    node.process.kill()
                    node.start()


@contextlib.asynccontextmanager
async def open_cluster(store_url, amqp_url, *, roles=ROLES * 2, proxied_names=()):
    """`proxied_names`, such as "worker-1" or "client", connect to the servers through proxies."""
    urls = {"store_url": store_url, "amqp_url": amqp_url}
    settings = {**urls, "namespace": f"chaos-{uuid.uuid4().hex[:12]}"}
    async with contextlib.AsyncExitStack() as stack:
        directory = stack.enter_context(create_log_directory())
        env = _build_env(settings)
        env[operation_log.PATH_VARIABLE] = str(directory / OPERATION_LOG_NAME)
        cluster = Cluster(directory, stack.enter_context(Processes(env)), settings)
        stack.callback(cluster.copy_logs)
        for name, (key, url) in itertools.product(proxied_names, urls.items()):
            cluster.proxies[name, key] = stack.enter_context(Proxy(url))
        stack.callback(asyncio.create_task(cluster.supervise_nodes()).cancel)
        await cluster.add_nodes(*roles)
        cluster.client = await stack.enter_async_context(
            perdure.connect(
                patience=CLIENT_TIMEOUT_S, **settings | cluster.get_proxy_urls("client")
            )
        )
        yield cluster
        assert not cluster.crashes, cluster.crashes
        assert not (tracebacks := cluster.count_log_matches(r".*\nTraceback")), tracebacks
