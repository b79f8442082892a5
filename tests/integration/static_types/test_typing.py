"""Runs mypy on samples of user code, to check the static types of the public API."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import CHECKOUT

SAMPLE = Path(__file__).with_name("typed_definitions.py")


def run_mypy(path):
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", path]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


@pytest.mark.timeout(600)
def test_a_wrong_argument_or_result_is_a_type_error_at_the_call():
    report = run_mypy(SAMPLE).stdout
    error_lines = {int(line) for line in re.findall(r"typed_definitions\.py:(\d+): error", report)}
    lines = enumerate(SAMPLE.read_text().splitlines(), 1)
    assert error_lines == {number for number, line in lines if line.endswith("# expected error")}, (
        report
    )


@pytest.mark.timeout(600)
def test_client_calls_have_the_types_that_the_sample_asserts():
    report = run_mypy(SAMPLE.with_name("typed_calls.py"))
    assert report.returncode == 0, report.stdout
