"""Runs the Compose file's services as processes.

Commands, environments and health checks come from the file. Only addresses change: each service
listens on a free loopback port, and each volume is a temporary directory.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.integration.deploy import files
from tests.support import server_binaries
from tests.support.managed_process import LOOPBACK, ManagedProcess, find_free_port
from tests.support.processes import CHECKOUT
from tests.support.servers import RabbitServer

LISTENING_PORTS = ("9464", "8080")


class Image:
    """The Dockerfile's files and wheel in a venv, with the test environment's dependencies."""

    def __init__(self, root):
        source, self.workdir, prefix = root / "source", root / "app", root / "venv"
        source.mkdir()
        for name, destination in files.list_copied_paths():
            if name.startswith("examples/"):
                shutil.copytree(CHECKOUT / name, self.workdir / destination)
            elif (CHECKOUT / name).is_dir():
                shutil.copytree(CHECKOUT / name, source / destination)
            else:
                shutil.copy(CHECKOUT / name, source / destination)
        build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
        subprocess.run(build, cwd=source, check=True)
        [wheel] = source.glob("dist/*.whl")
        venv.create(prefix, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install"]
        subprocess.run([*pip, "--quiet", "--no-index", "--no-deps", wheel], check=True)
        # A .pth entry follows the wheel on sys.path, and the .pth files in that directory are not
        # processed, so the editable install of the checkout is not imported.
        [site] = prefix.glob("lib/*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        [[entrypoint]] = files.read_instructions("ENTRYPOINT")
        self.entrypoint = entrypoint.strip("[]")
        self.env = dict(pair.split("=") for line in files.read_instructions("ENV") for pair in line)
        self.env["PATH"] = os.pathsep.join([str(prefix / "bin"), *os.get_exec_path()])


class Broker(RabbitServer):
    def __init__(self, service):
        super().__init__()
        self._env |= service["environment"]
        self._health_check = service["healthcheck"]["test"][1:]

    def is_healthy(self):
        script = Path(server_binaries.require_binary(self.program)).with_name(self._health_check[0])
        return subprocess.run([script, *self._health_check[1:]], env=self._env).returncode == 0


class Container(ManagedProcess):
    def __init__(self, command, health_check, log_path, env, cwd, ports):
        super().__init__(command, log_path, env=env, cwd=cwd)
        self.ports = ports
        self._health_check = health_check
        self._run_options = {"env": env, "cwd": cwd}

    def run_command(self, *command):
        return subprocess.run(command, capture_output=True, text=True, **self._run_options)

    def is_healthy(self):
        return self.run_command(*self._health_check).returncode == 0


class Stack(ExitStack):
    def __init__(self, image, directory):
        super().__init__()
        self.image, self.directory, self.volume = image, directory, directory / "data"
        self.variables = {name: secrets.token_hex(24) for name in files.SECRETS}
        self.services = files.load_compose_services(self.variables)
        self.redis_port = str(find_free_port())
        self.running = defaultdict(list)
        self.all_containers = defaultdict(list)
        self.broker = Broker(self.services["rabbitmq"])
        self.archive_volume = directory / "archive"
        self.volume.mkdir()
        self.archive_volume.mkdir()

    def __enter__(self):
        self.enter_context(self.broker)
        return self

    def _rewrite_addresses(self, text, ports):
        if text == "/archive":
            return str(self.archive_volume)
        text = text.replace("0.0.0.0", LOOPBACK)
        for container_port, host_port in ports.items():
            if text == container_port:
                return host_port
            text = text.replace(f":{container_port}/", f":{host_port}/")
        text = text.replace("@redis:6379", f"@{LOOPBACK}:{self.redis_port}")
        return text.replace("@rabbitmq:5672", f"@{LOOPBACK}:{self.broker.port}")

    def build_environment(self, name, ports=()):
        environment = self.services[name]["environment"]
        return {
            key: self._rewrite_addresses(value, dict(ports)) for key, value in environment.items()
        }

    def _start_container(self, name):
        service = self.services[name]
        ports = {port: str(find_free_port()) for port in LISTENING_PORTS}
        health_check = [
            self._rewrite_addresses(argument, ports)
            for argument in service["healthcheck"]["test"][1:]
        ]
        if name == "redis":
            program, *options = shlex.split(service["command"])
            address = ["--bind", LOOPBACK, "--port", self.redis_port]
            command = [server_binaries.require_binary(program), *options, *address]
            cwd = self.volume
            health_check[1:1] = ["-p", self.redis_port]
        else:
            arguments = [
                self._rewrite_addresses(argument, ports) for argument in service["command"]
            ]
            command, cwd = [self.image.entrypoint, *arguments], self.image.workdir
        log_path = self.directory / f"{name}-{len(self.all_containers[name])}.log"
        env = self.image.env | self.build_environment(name, ports)
        container = self.enter_context(Container(command, health_check, log_path, env, cwd, ports))
        self.all_containers[name].append(container)
        return container

    def scale_services(self, **counts):
        """Like `up --wait --scale`, but scaling down stops the oldest containers.

        Asserts that each exits with status 0 within its `stop_grace_period`.
        """
        started = []
        for name, count in counts.items():
            containers = self.running[name]
            while len(containers) < count:
                containers.append(self._start_container(name))
                started.append(containers[-1])
            while len(containers) > count:
                grace_s = int(self.services[name].get("stop_grace_period", "10s").rstrip("s"))
                container = containers.pop(0)
                assert container.stop(grace_s) == 0, container.log
        for container in started:
            container.wait_until(container.is_healthy, f"{container.log_path.stem} to be healthy")
