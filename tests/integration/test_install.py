"""Tests the package when installed outside the checkout, with this interpreter's dependencies."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import CHECKOUT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
APP_SOURCE = """
import perdure

@perdure.activity.define
def get_package_path() -> str:
    return perdure.__file__

@perdure.workflow.define
async def locate_package() -> str:
    return await get_package_path()
"""


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_files(package):
    paths = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return sorted(path.relative_to(package) for path in paths if path.is_file())


def build_wheel(source):
    run_command(*PIP, "wheel", *OFFLINE_OPTIONS, "--wheel-dir", source / "dist", source)
    [wheel] = (source / "dist").glob("*.whl")
    return wheel


def create_git_repository(source):
    # With no inherited variables, neither a hook's GIT_DIR nor a user's settings can interfere.
    options = {"cwd": source, "env": {"PATH": os.environ["PATH"]}}
    run_command("git", "init", **options)
    run_command("git", "add", ".", **options)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run_command("git", *author, "commit", "-mx", **options)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("create_requirement", [build_wheel, create_git_repository])
def test_run_works_after_installing(create_requirement, tmp_path):
    source, site_directory = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        CHECKOUT / "perdure", source / "perdure", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    options = [*OFFLINE_OPTIONS, "--no-compile", "--target", site_directory]
    run_command(*PIP, "install", *options, create_requirement(source))
    assert list_files(site_directory / "perdure") == list_files(source / "perdure")

    (tmp_path / "app.py").write_text(APP_SOURCE)
    env = {"PYTHONPATH": str(site_directory)}
    stdout = run_command(
        site_directory / "bin" / "perdure", "run", "app.py:locate_package", cwd=tmp_path, env=env
    )
    assert Path(json.loads(stdout)) == site_directory / "perdure" / "__init__.py"
