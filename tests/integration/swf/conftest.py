"""One endpoint on the services serves most tests, which are isolated by domain."""

import os
import uuid

import pytest

from tests.integration.swf.support import Domain, Endpoint, connect
from tests.support.aws_environment import ISOLATED_AWS_ENV
from tests.support.processes import Processes


@pytest.fixture(scope="package", autouse=True)
def isolated_from_aws():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in ISOLATED_AWS_ENV.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="package")
def cluster(isolated_from_aws, redis_url, amqp_url):
    env = {
        "PERDURE_REDIS_URL": redis_url,
        "PERDURE_AMQP_URL": amqp_url,
        "PERDURE_NAMESPACE": f"swf-{uuid.uuid4().hex[:12]}",
    }
    with Processes(env) as processes:
        processes.start_coordinator()
        yield processes
        # A worker logs the traceback of an activity that fails on purpose.
        logs = [
            p.log for p in processes.started_processes if not p.log_path.stem.startswith("worker")
        ]
        assert "Traceback" not in "".join(logs), processes.read_logs()


@pytest.fixture(scope="package")
def endpoint(cluster):
    return Endpoint(cluster)


@pytest.fixture(scope="package")
def client(endpoint):
    return connect(endpoint.url)


@pytest.fixture(scope="package")
def embedded_client(isolated_from_aws, tmp_path_factory):
    with Processes({"PERDURE_DB": str(tmp_path_factory.mktemp("swf") / "swf.db")}) as processes:
        yield connect(Endpoint(processes).url)


@pytest.fixture
def swf(client):
    return Domain(client)
