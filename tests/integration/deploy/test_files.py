"""Checks the deployment files with their own validators, and against each other."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from perdure.shared.config.settings import Settings
from tests.integration.deploy import files
from tests.integration.deploy.files import COMPOSE, DOCKERFILE, KUBERNETES, SECRETS
from tests.support.processes import CHECKOUT

VARIABLES = {name: f"{name}-value" for name in SECRETS}
ROLES = ("coordinator", "decider", "worker", "node", "console")


def require_tool(name):
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    return path or pytest.skip(f"{name} is not installed")


def run_command(*command, **variables):
    env = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return subprocess.run(command, env=env | variables, capture_output=True, text=True)


def check_output(*command, **variables):
    result = run_command(*command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def compose_config(tmp_path):
    """The `compose config` command. It needs no Docker daemon, and ignores the developer's .env."""
    has_plugin = (
        shutil.which("docker") and run_command("docker", "compose", "version").returncode == 0
    )
    compose = ["docker", "compose"] if has_plugin else [require_tool("docker-compose")]
    (tmp_path / "empty.env").touch()
    return [*compose, "--file", COMPOSE, "--env-file", tmp_path / "empty.env", "config"]


def test_compose_file_follows_the_specification():
    check_output(
        require_tool("check-jsonschema"), "--builtin-schema", "vendor.compose-spec", COMPOSE
    )


def test_compose_reads_the_file_as_these_tests_do(compose_config):
    resolved = yaml.safe_load(check_output(*compose_config, **VARIABLES))["services"]
    parsed = files.load_compose_services(VARIABLES)
    assert resolved.keys() == parsed.keys()
    for name, service in parsed.items():
        assert resolved[name]["environment"] == service["environment"]
        assert resolved[name]["healthcheck"]["test"] == service["healthcheck"]["test"]


def test_compose_names_a_missing_secret(compose_config):
    result = run_command(*compose_config, REDIS_PASSWORD="a", RABBITMQ_PASSWORD="b")
    assert result.returncode != 0
    assert "PERDURE_TOKEN" in result.stderr


def test_no_secret_has_a_default():
    uses = re.findall(rf"\$\{{({'|'.join(SECRETS)})\b(..)", COMPOSE.read_text())
    assert set(uses) == {(name, ":?") for name in SECRETS}


def test_ports_are_published_on_loopback_only():
    services = files.load_compose_services(VARIABLES).values()
    hosts = {port.split(":")[0] for service in services for port in service.get("ports", ())}
    assert hosts == {"127.0.0.1"}


def test_dockerfile_passes_hadolint():
    check_output(require_tool("hadolint"), DOCKERFILE)


def test_the_build_context_is_what_the_dockerfile_copies():
    patterns = (CHECKOUT / ".dockerignore").read_text().splitlines()
    included = {pattern[1:] for pattern in patterns if pattern.startswith("!")}
    assert "*" in patterns
    assert included == {source for source, _ in files.list_copied_paths()}


def test_manifests_follow_the_kubernetes_schema():
    assert {*files.list_manifests(), KUBERNETES / "kustomization.yaml"} == set(KUBERNETES.iterdir())
    report = check_output(
        require_tool("kubernetes-validate"), "--strict", *files.list_manifests(), files.RESTORE_POD
    )
    assert {line.split()[0] for line in report.splitlines()} == {"INFO"}


def test_kustomize_sets_the_image_of_every_role():
    rendered = check_output(require_tool("kubectl"), "kustomize", KUBERNETES)
    assert rendered.count("image: registry.example.com/perdure:") == len(ROLES)


@pytest.mark.parametrize("name", ["redis", "rabbitmq", *ROLES])
def test_kubernetes_matches_the_compose_file(name):
    """If the two match, the tests of the Compose file's commands also cover the manifests."""
    service = files.load_compose_services(VARIABLES)[name]
    pod = files.load_pod_specs()[name]
    [container] = pod["containers"]
    [config] = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["configMapGenerator"]
    env = dict(line.split("=") for line in config["literals"]) if "envFrom" in container else {}

    def expand_variables(text):
        return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

    for entry in container["env"]:
        secret = entry.get("valueFrom", {}).get("secretKeyRef")
        secrets = {"PERDURE_TOKENS": ""} if secret and secret.get("optional") else VARIABLES
        value = secrets[secret["key"]] if secret else expand_variables(entry["value"])
        env[entry["name"]] = value.replace("@perdure-", "@")
    command = service.get("command", [])
    expected_arguments = shlex.split(command) if isinstance(command, str) else command
    assert [
        expand_variables(argument) for argument in container.get("args", [])
    ] == expected_arguments
    assert service["environment"].items() <= env.items()
    assert container["image"] == service["image"]
    if name in ROLES:
        settings = {f"PERDURE_{field.upper()}" for field in Settings.__struct_fields__}
        assert {variable for variable in env if variable.startswith("PERDURE_")} <= settings
        [port], probe = container["ports"], container["readinessProbe"]["httpGet"]
        assert probe["port"] == port["name"]
        assert f":{port['containerPort']}{probe['path']}" in service["healthcheck"]["test"][-1]
        assert f"{pod['terminationGracePeriodSeconds']}s" == service["stop_grace_period"]
        [[user]] = files.read_instructions("USER")
        assert user == "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])


@pytest.mark.parametrize("name", ["coordinator", "decider", "worker", "node", "console"])
def test_each_role_has_the_archive_on_a_volume(name):
    service, pod = files.load_compose_services(VARIABLES)[name], files.load_pod_specs()[name]
    directory = service["environment"]["PERDURE_ARCHIVE_URL"]
    assert f"perdure-archive:{directory}" in service["volumes"]
    assert directory in files.list_persistent_mounts(pod, pod["containers"][0])
