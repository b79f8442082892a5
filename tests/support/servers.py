"""Private Redis and RabbitMQ servers on free loopback ports.

A server keeps its port and its data through `stop`, `kill` and `restart`. Leaving its `with` block
kills it and deletes the data. Every call blocks until it has taken effect, so a coroutine whose
event loop must stay responsive calls it through `asyncio.to_thread`.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import redis

from tests.support import server_binaries
from tests.support.managed_process import (
    LOOPBACK,
    ManagedProcess,
    accepts_connections,
    find_free_port,
)

DURABLE_REDIS_OPTIONS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "maxmemory-policy": "noeviction",
}


class Server(ABC):
    program: str
    process: ManagedProcess

    def __init__(self) -> None:
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix=f"perdure-{self.program}-"))
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)

    @property
    @abstractmethod
    def url(self) -> str: ...

    @abstractmethod
    def start(self) -> None: ...

    @property
    def pid(self) -> int:
        return self.process.pid

    def stop(self) -> None:
        self.process.stop()

    def kill(self) -> None:
        self.process.kill()

    def restart(self) -> None:
        """Stops the server gracefully if it is running, and starts it on the same data."""
        self.stop()
        self.start()

    def _spawn_process(
        self, *command: str | Path, env: dict[str, str] | None = None
    ) -> ManagedProcess:
        log_path = self.directory / "output.log"
        process = ManagedProcess(command, log_path, env=env, cwd=self.directory)
        return self._cleanup.enter_context(process)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


class RedisServer(Server):
    """A Redis with durable settings. `options` override them, as in `maxmemory_policy="..."`."""

    program = "redis-server"

    def __init__(self, **options: object) -> None:
        super().__init__()
        self.options = {
            "bind": LOOPBACK,
            "port": self.port,
            "save": '""',
            **DURABLE_REDIS_OPTIONS,
            **{name.replace("_", "-"): value for name, value in options.items()},
        }

    @property
    def url(self) -> str:
        return f"redis://{LOOPBACK}:{self.port}/0"

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    def create_client(self) -> redis.Redis:
        return redis.Redis.from_url(self.url, decode_responses=True)

    def start(self) -> None:
        self._start_with_config()

    def _start_with_config(self, *arguments: str) -> None:
        config = self.directory / "redis.conf"
        if not config.exists():  # Sentinel records failovers in this file.
            config.write_text("".join(f"{name} {value}\n" for name, value in self.options.items()))
        self.process = self._spawn_process(
            server_binaries.require_binary(self.program), config, *arguments
        )
        self.process.wait_until(self._is_ready, "Redis to reply to PING")

    def _is_ready(self) -> bool:
        with (
            contextlib.suppress(redis.ConnectionError, redis.TimeoutError),
            self.create_client() as probe,
        ):
            return bool(probe.ping())
        return False


class RabbitServer(Server):
    """A broker. `config` holds lines of rabbitmq.conf.

    It has its own Erlang port mapper (epmd), unless it joins the cluster of a running `seed_node`.
    """

    program = "rabbitmq-server"

    def __init__(
        self, config: dict[str, object] | None = None, seed_node: RabbitServer | None = None
    ) -> None:
        super().__init__()
        self.config = {
            "listeners.tcp.default": f"{LOOPBACK}:{self.port}",
            "distribution.listener.interface": LOOPBACK,
            **(config or {}),
        }
        self._epmd: ManagedProcess | None = None
        self._epmd_port = find_free_port()
        self.node_name = f"perdure{self.port}@localhost"
        if seed_node is not None:
            self._epmd, self._epmd_port = seed_node._epmd, seed_node._epmd_port
            shutil.copy(seed_node.directory / ".erlang.cookie", self.directory)
            self.config["cluster_formation.peer_discovery_backend"] = "classic_config"
            for number, node in enumerate((seed_node, self), 1):
                self.config[f"cluster_formation.classic_config.nodes.{number}"] = node.node_name
        self._env = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str(self.directory),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._epmd_port),
            # For every Erlang VM, including rabbitmqctl's: loopback only, and no busy waiting.
            "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1}"
            " +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": self.node_name,
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_LOGS": "-",
            # Makes the start script exec the VM, so that `pid` is the broker's.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{LOOPBACK}:{self.port}/"

    def start(self) -> None:
        script = server_binaries.require_binary(self.program)
        if self._epmd is None:  # Erlang would start it as a daemon that outlives the tests.
            self._epmd = self._spawn_process("epmd", env=self._env)
            self._epmd.wait_until(lambda: accepts_connections(self._epmd_port), "epmd to listen")
        lines = "".join(f"{name} = {value}\n" for name, value in self.config.items())
        (self.directory / "rabbitmq.conf").write_text(lines)
        self.process = self._spawn_process(script, env=self._env)
        self.process.wait_until(lambda: accepts_connections(self.port), "RabbitMQ to listen", 110)

    def wipe_data(self) -> None:
        """Kills the broker and starts it again with no queues and no messages."""
        self.kill()
        shutil.rmtree(self.directory / "data")
        self.start()

    def set_memory_alarm(self, enabled: bool) -> None:
        """Raises or clears the alarm that blocks every publishing connection."""
        self.run_rabbitmqctl("set_vm_memory_high_watermark", "0.000001" if enabled else "0.4")

    def run_rabbitmqctl(self, *arguments: str) -> str:
        """Runs rabbitmqctl against this broker and returns its output."""
        script = Path(server_binaries.require_binary(self.program)).with_name("rabbitmqctl")
        command = [script, *arguments]
        return subprocess.check_output(command, env=self._env, cwd=self.directory, text=True)


def _needs_container(server: type[Server]) -> bool:
    return (
        server_binaries.find_binary(server.program) is None
        and server_binaries.is_docker_available()
    )


@contextlib.contextmanager
def _run_container(image: str, port: int, ready_message: str, *command: str) -> Iterator[str]:
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    host_port = find_free_port()
    container = DockerContainer(image).with_command(list(command))
    container.with_bind_ports(port, (LOOPBACK, host_port))
    with container.waiting_for(LogMessageWaitStrategy(ready_message)):
        yield f"{LOOPBACK}:{host_port}"


@contextlib.contextmanager
def start_redis() -> Iterator[str]:
    """Yields the URL of a private Redis, which runs in Docker if its binary is missing."""
    if _needs_container(RedisServer):
        flags = [
            word for name, value in DURABLE_REDIS_OPTIONS.items() for word in (f"--{name}", value)
        ]
        with _run_container("redis:8", 6379, "Ready to accept", "redis-server", *flags) as address:
            yield f"redis://{address}/0"
    else:
        with RedisServer() as server:
            yield server.url


@contextlib.contextmanager
def start_rabbit() -> Iterator[str]:
    """Yields the URL of a private RabbitMQ, which runs in Docker if its binary is missing."""
    if _needs_container(RabbitServer):
        with _run_container("rabbitmq:4", 5672, "startup complete", "rabbitmq-server") as address:
            yield f"amqp://guest:guest@{address}/"
    else:
        with RabbitServer() as server:
            yield server.url


def install_missing_binaries() -> None:
    """Installs nothing if Docker can run the servers instead."""
    programs = RedisServer.program, RabbitServer.program
    missing = [program for program in programs if not server_binaries.find_binary(program)]
    if missing and not server_binaries.is_docker_available():
        server_binaries.install_packages(*missing)
