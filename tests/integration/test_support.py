"""The fault injection tools cause real faults. Otherwise the tests that use them prove nothing."""

import sys

import psutil
import pytest
import redis

from tests.support.managed_process import ManagedProcess, accepts_connections
from tests.support.polling import wait_until_sync
from tests.support.processes import CHECKOUT
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer

OWNER_SCRIPT = """
import signal
from tests.support.servers import RedisServer
with RedisServer() as server:
    print(server.port, "ready", flush=True)
    signal.pause()
"""


def test_a_server_exits_when_its_owner_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ManagedProcess(
        [sys.executable, "-c", OWNER_SCRIPT], tmp_path / "log", cwd=CHECKOUT
    ) as owner:
        owner.wait_for_log("ready")
        port = int(owner.log.split()[-2])
        assert accepts_connections(port)
        psutil.Process(owner.pid).kill()
        wait_until_sync(lambda: not accepts_connections(port), "the server to exit")


def test_the_proxy_delays_traffic_and_drops_connections():
    with (
        RedisServer() as server,
        Proxy(server.url) as proxy,
        server.create_client() as direct_client,
    ):
        client = redis.Redis.from_url(proxy.url, socket_timeout=30)
        connection = client.connection_pool.get_connection()

        proxy.black_hole()
        connection.send_command("INCR", "count")
        assert not connection.can_read(timeout=0.1)
        assert direct_client.get("count") is None

        proxy.black_hole(replies_only=True)
        wait_until_sync(lambda: direct_client.get("count") == "1", "the request to arrive")
        assert not connection.can_read(timeout=0.1)

        proxy.restore_connectivity()
        assert connection.read_response() == 1

        proxy.drop_connections(reject_new=True)
        for operation in connection.read_response, client.ping:
            with pytest.raises(redis.ConnectionError):
                operation()

        proxy.restore_connectivity()
        assert client.incr("count") == 2
