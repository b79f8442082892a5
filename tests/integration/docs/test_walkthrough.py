"""Runs each page's code blocks in order, in an empty directory.

A Python block that begins with `# name.py` is saved under that name for a later command to use.
Any other block is run. The output that a `console` block shows must appear in the actual output,
where `…` matches any text.
"""

import os
import re
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.integration.docs.pages import PAGES, Command
from tests.support import server_binaries
from tests.support.managed_process import ManagedProcess, find_free_port
from tests.support.processes import CHECKOUT

# The other commands install software, or need Docker, Kubernetes or AWS's tools.
RUNNABLE_COMMAND = re.compile(
    r"(perdure|python(?! -m (benchmarks|tests))|pytest|curl|redis-cli|export) "
)
PLACEHOLDER_DOMAIN = "example.com"  # a command that names a remote server is never run
SERVER_COMMAND = re.compile(r"perdure (dev|node|serve|swf|coordinator|decider|worker)\b")
DEFAULT_APP_SOURCE = """
from perdure import workflow

@workflow.define
async def greet(name: str) -> str:
    return f"Hello, {name}"
"""
# Commands that a page assumes were run. They run before its first command.
SETUP_COMMANDS = {
    "console": ["perdure run app.py:greet Ada"],
    "http-api": ["export PERDURE_TOKEN=a-long-enough-secret-for-a-test", "perdure dev app.py"],
    "repair": ["perdure run app.py:greet Ada"],
    "schedules": ["perdure dev reports.py"],
}
NEEDS_SERVICES = ("perdure worker ", "perdure node ")


class PageRunner:
    def __init__(self, directory, namespace, get_service_env, cleanup):
        self.directory, self.get_service_env, self.cleanup = directory, get_service_env, cleanup
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PERDURE_", "OTEL_"))
        }
        self.env |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(CHECKOUT),
            "PYTHONUNBUFFERED": "1",
            "PERDURE_NAMESPACE": namespace,
        }
        self.port = None  # the latest server's port, which replaces 8080 and 8444
        (directory / "examples").symlink_to(CHECKOUT / "examples")
        (directory / "app.py").write_text(DEFAULT_APP_SOURCE)

    def run_python(self, source):
        source = re.sub(r"asyncio\.sleep\((1|5|10)\)", "asyncio.sleep(0.01)", source)
        name_match = re.match(r"# (\w+\.py)\n", source)
        file = name_match[1] if name_match else "block.py"
        (self.directory / file).write_text(self.rewrite_addresses(source))
        if not name_match or "__main__" in source:
            self.run_command(Command(f"python {file}", []))

    def run_command(self, command):
        line = self.rewrite_addresses(command.line)
        if line.startswith("export "):
            self.export_variables(command)
        elif SERVER_COMMAND.match(line):
            self.start_server(command)
        else:
            expected_lines = command.expected_output
            expect_failure = any(text.startswith("Error:") for text in expected_lines)
            output = self.run_shell(line, expect_failure)
            fragments = [part for text in expected_lines for part in text.strip().split("…")]
            assert re.search(".*".join(map(re.escape, fragments)), output, re.S), output
            if line.startswith("redis-cli"):
                assert "WorkflowExecutionCompleted" in output

    def rewrite_addresses(self, text):
        text = re.sub(r"127\.0\.0\.1:(8080|8444)", f"127.0.0.1:{self.port}", text)
        if text.startswith("redis-cli"):
            url = shlex.quote(self.env["PERDURE_REDIS_URL"])
            text = text.replace("redis-cli", f"redis-cli -u {url}")
            text = text.replace(" 0 default ", f" 0 {self.env['PERDURE_NAMESPACE']} ")
        if text.startswith("curl "):
            server_binaries.require_binary("curl")
        return re.sub(r"^curl ", "curl --noproxy '*' --fail-with-body ", text)

    def run_shell(self, line, expect_failure=False):
        log_path = self.directory / "command.log"
        log_path.write_text("")
        with ManagedProcess(
            ["sh", "-c", line], log_path, env=self.env, cwd=self.directory
        ) as process:
            process.wait_until(lambda: process.returncode is not None, line)
        assert bool(process.returncode) == expect_failure, f"{line}\n{process.log}"
        return process.log

    def export_variables(self, command):
        for name in re.findall(r" ([A-Z_]+)=", command.line):
            if name in ("PERDURE_REDIS_URL", "PERDURE_AMQP_URL"):
                self.env[name] = self.get_service_env()[name]
            else:
                self.env[name] = self.run_shell(f'{command.line}\nprintf %s "${name}"')

    def start_server(self, command):
        argv = command.argv
        if argv[1] in ("dev", "serve", "swf"):
            self.port = find_free_port()
            argv += ["--port", str(self.port)]
        env = self.env | (self.get_service_env() if command.line.startswith(NEEDS_SERVICES) else {})
        log_path = self.directory / f"{argv[1]}.log"
        process = self.cleanup.enter_context(
            ManagedProcess(argv, log_path, env=env, cwd=self.directory)
        )
        process.wait_for_log("ready")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_blocks_run(page, tmp_path, namespace, request):
    setup_commands = [Command(line, []) for line in SETUP_COMMANDS.get(page.name, ())]
    with ExitStack() as cleanup:
        runner = PageRunner(
            tmp_path, namespace, lambda: request.getfixturevalue("service_env"), cleanup
        )
        for step in page.steps:
            if isinstance(step, str):
                runner.run_python(step)
            elif RUNNABLE_COMMAND.match(step.line) and PLACEHOLDER_DOMAIN not in step.line:
                for command in (*setup_commands, step):
                    runner.run_command(command)
                setup_commands = []
