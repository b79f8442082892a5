import asyncio
import json
import logging
import os
import sys
from dataclasses import dataclass

import pytest
import uvloop
from click.testing import CliRunner

import perdure
from perdure.cli import main
from tests.integration.cli import app

COMMAND_TIMEOUT_S = 45


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error_line(self):
        """The single error line that a failed command prints."""
        assert self.exit_code != 0
        assert self.stdout == ""
        [line] = self.stderr.splitlines()
        return line


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty directory and with no settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in [name for name in os.environ if name.startswith("PERDURE_")]:
        monkeypatch.delenv(name)
    root_logger = logging.getLogger()

    def run_with_timeout(coroutine):
        """A command that hung in a thread would keep pytest from ever exiting."""
        return original_run(asyncio.wait_for(coroutine, COMMAND_TIMEOUT_S))

    original_run = uvloop.run
    monkeypatch.setattr(uvloop, "run", run_with_timeout)

    def run_command(*arguments, stdin=None):
        handlers, level = list(root_logger.handlers), root_logger.level
        try:
            result = CliRunner().invoke(
                main, list(map(str, arguments)), input=stdin, catch_exceptions=False
            )
        finally:
            root_logger.handlers, root_logger.level = handlers, level
        return CommandResult(result.exit_code, result.stdout, result.stderr)

    return run_command


@pytest.fixture
async def client(invoke):
    async with perdure.embedded(app) as client:
        yield client


@pytest.fixture
def cli(invoke, client):
    """Like `invoke`, but awaitable, and with an engine running in this process."""
    return lambda *arguments, **options: asyncio.to_thread(invoke, *arguments, **options)
