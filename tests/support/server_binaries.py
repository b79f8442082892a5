"""Locates the server executables, and installs their Debian packages if they are missing."""

import fcntl
import functools
import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path


def find_binary(program: str) -> str | None:
    # Debian's wrappers on PATH switch to the service's user and directories; these programs do not.
    postgres_directories = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    directories = ["/usr/lib/rabbitmq/bin", *postgres_directories, *os.get_exec_path()]
    return shutil.which(program, path=os.pathsep.join(directories))


@functools.cache
def is_docker_available() -> bool:
    return (
        find_binary("docker") is not None
        and subprocess.run(["docker", "info"], capture_output=True).returncode == 0
    )


def require_binary(program: str, package: str | None = None) -> str:
    """Returns the path of `program`, after installing its Debian package if it is missing."""
    if find_binary(program) is None:
        install_packages(package or program)
    path = find_binary(program)
    if path is None:
        raise FileNotFoundError(f"{program} is still missing after installing its package")
    return path


def install_packages(*packages: str) -> None:
    names = " and ".join(packages)
    if find_binary("apt-get") is None or os.geteuid() != 0:
        raise FileNotFoundError(
            f"install {names}; automatic installation requires apt-get and root"
        )
    print(f"Installing Debian's {names}; no system service is started.", file=sys.stderr)
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Serializes parallel test processes.
        _run_apt_get("update")
        # Packages call this hook before they start a service. An existing one is not replaced.
        policy = Path("/usr/sbin/policy-rc.d")
        created_policy = not policy.exists()
        if created_policy:
            policy.write_text("#!/bin/sh\nexit 101\n")
            policy.chmod(0o755)
        try:
            _run_apt_get("install", "--yes", "--no-install-recommends", *packages)
        finally:
            if created_policy:
                policy.unlink()


def _run_apt_get(*arguments: str) -> None:
    subprocess.run(
        ["apt-get", "-qq", *arguments],
        env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
