"""moto's S3 server on a free loopback port, and the environment that confines clients to it."""

import sys

import httpx

from tests.support.aws_environment import ISOLATED_AWS_ENV
from tests.support.managed_process import LOOPBACK, accepts_connections
from tests.support.servers import Server


def build_s3_environment(endpoint_url: str) -> dict[str, str]:
    """With these, no client reads the developer's AWS files or looks for instance metadata."""
    return {"AWS_ENDPOINT_URL": endpoint_url, **ISOLATED_AWS_ENV}


class S3Server(Server):
    """Keeps its objects in memory, so a restart loses them."""

    program = "moto"

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def start(self) -> None:
        command = [
            sys.executable,
            "-m",
            "moto.server",
            "--host",
            LOOPBACK,
            "--port",
            str(self.port),
        ]
        self.process = self._spawn_process(*command, env=build_s3_environment(self.url))
        self.process.wait_until(lambda: accepts_connections(self.port), "moto to listen")

    def create_bucket(self, name: str) -> None:
        httpx.put(f"{self.url}/{name}", trust_env=False, timeout=60).raise_for_status()
