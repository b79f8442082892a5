"""Commands that run workflow code share one secret hash seed per namespace."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

APP_SOURCE = """
import os
from perdure import activity, workflow

@activity.define
async def read_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if "HASH" in name}

@activity.define
async def visit(name: str) -> None: ...

@workflow.define
async def report_hash(text: str = "text"):
    return [hash(text), await read_environment(), text]

@workflow.define
async def visit_members() -> None:
    await visit(" ".join({f"member {index}" for index in range(20)}))
    raise KeyError("the run stays open")
"""
MODULE_COMMAND = [sys.executable, "-m", "perdure"]
SCRIPT_COMMAND = [str(Path(sys.executable).with_name("perdure"))]


@pytest.fixture
def run_command(tmp_path):
    (tmp_path / "hashes.py").write_text(APP_SOURCE)
    environment = {name: value for name, value in os.environ.items() if "HASH" not in name}

    def run(*arguments, program=MODULE_COMMAND, stdin="", **variables):
        options = {"cwd": tmp_path, "env": environment | variables, "timeout": 60}
        command = [*program, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, **options)

    return run


def test_concurrent_processes_agree_on_a_seed_that_no_subprocess_inherits(run_command):
    def report_hash(program):
        result = run_command("run", "hashes.py:report_hash", "-", program=program, stdin='"input"')
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    with ThreadPoolExecutor() as executor:
        first, second = executor.map(report_hash, [MODULE_COMMAND, SCRIPT_COMMAND])
    assert first == second == report_hash(MODULE_COMMAND)
    assert first[1:] == [{}, "input"]
    other = run_command("run", "hashes.py:report_hash", "input", "--namespace", "other")
    assert json.loads(other.stdout)[0] != first[0]


def test_the_users_seed_initializes_a_namespace_and_never_changes_it(run_command):
    code = "print(hash('text'))"
    expected_hash = int(
        run_command("-c", code, program=[sys.executable], PYTHONHASHSEED="7").stdout
    )
    for user_seed in ("7", "8"):
        result = run_command("run", "hashes.py:report_hash", PYTHONHASHSEED=user_seed)
        assert json.loads(result.stdout)[:2] == [expected_hash, {"PYTHONHASHSEED": user_seed}]
        assert ("PYTHONHASHSEED is ignored" in result.stderr) == (user_seed == "8")


def test_check_replays_under_the_seed_of_the_deciders(run_command, tmp_path):
    assert "the run stays open" in run_command("run", "hashes.py:visit_members").stderr
    (tmp_path / "fixed.py").write_text(APP_SOURCE.replace("raise KeyError", "str"))
    result = run_command("check", "fixed.py")
    assert "1 run checked; 0 would break" in result.stderr, result.stdout


@pytest.mark.parametrize("flags", [(), ("--db=other.db", "--namespace", "other")])
def test_run_imports_the_command_line_only_after_its_restart(run_command, flags):
    for _ in "new file", "existing file":
        result = run_command("run", "hashes.py:report_hash", *flags, PYTHONPROFILEIMPORTTIME="1")
        modules = [line.split()[-1] for line in result.stderr.splitlines()]
        assert (modules.count("perdure.launcher"), modules.count("perdure.cli")) == (2, 1)


def test_a_wrong_guess_of_the_seed_is_corrected(run_command):
    expected = run_command("run", "hashes.py:report_hash", "--db", "last.db").stdout
    actual = run_command("run", "hashes.py:report_hash", "--db", "first.db", "--db", "last.db")
    assert json.loads(actual.stdout) == json.loads(expected)
