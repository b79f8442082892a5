"""Reads the deployment files."""

import re
import shlex

import yaml

from tests.support.processes import CHECKOUT

DOCKERFILE = CHECKOUT / "deploy/Dockerfile"
COMPOSE = CHECKOUT / "deploy/compose.yaml"
KUBERNETES = CHECKOUT / "deploy/kubernetes"
RESTORE_POD = CHECKOUT / "deploy/restore-pod.yaml"
OPERATIONS_PAGE = CHECKOUT / "docs/operations.md"
SECRETS = ("REDIS_PASSWORD", "RABBITMQ_PASSWORD", "PERDURE_TOKEN")


def read_instructions(name):
    """Returns the arguments of each Dockerfile instruction called `name`."""
    lines = re.findall(rf"^{name} (.*)", DOCKERFILE.read_text(), re.MULTILINE)
    return [shlex.split(line) for line in lines]


def list_copied_paths():
    """Returns (source, destination) for each path that the Dockerfile copies from its context."""
    return [
        (source, destination)
        for *sources, destination in read_instructions("COPY")
        if not sources[0].startswith("--from")
        for source in sources
    ]


def interpolate_variables(text, variables):
    """Substitutes `${NAME:-default}` and `${NAME:?message}`."""

    def get_value(match):
        name, operator, default = match.groups()
        return variables.get(name, default) if operator == "-" else variables[name]

    return re.sub(r"\$\{(\w+):([-?])([^}]*)\}", get_value, text)


def load_compose_services(variables):
    return yaml.safe_load(interpolate_variables(COMPOSE.read_text(), variables))["services"]


def list_manifests():
    resources = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
    return [KUBERNETES / name for name in resources]


def load_pod_specs():
    """Returns each workload's pod spec, by the name of its container."""
    specs = [
        resource["spec"]["template"]["spec"]
        for path in list_manifests()
        for resource in yaml.safe_load_all(path.read_text())
        if "template" in resource["spec"]
    ]
    return {spec["containers"][0]["name"]: spec for spec in specs}


def list_persistent_mounts(pod, container):
    """Returns the paths at which `container` has a writable volume that outlives its pod."""
    temporary_names = {volume["name"] for volume in pod.get("volumes", ()) if "emptyDir" in volume}
    return {
        mount["mountPath"]
        for mount in container["volumeMounts"]
        if mount["name"] not in temporary_names and not mount.get("readOnly")
    }
