"""Servers of several real local nodes: Redis with replicas, and a RabbitMQ cluster."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from yarl import URL

from tests.support.managed_process import LOOPBACK, find_free_port
from tests.support.polling import wait_until_sync
from tests.support.servers import RabbitServer, RedisServer

# Short enough for a fast failover, long enough that a loaded machine does not cause one.
FAILURE_TIMEOUT_MS = 2000


def execute_command(node: RedisServer, *command: object) -> Any:
    # A Sentinel drops a node's clients when it promotes or demotes it.
    with contextlib.suppress(redis.ConnectionError), node.create_client() as client:
        return client.execute_command(*command)
    with node.create_client() as client:
        return client.execute_command(*command)


def have_replicas_caught_up(master: RedisServer, replica_count: int) -> bool:
    """A replica that has just synced is online up to a second before it receives new writes."""
    with master.create_client() as client:
        client.publish("replication-probe", "")
        return bool(client.wait(replica_count, 100) >= replica_count)


def _get_replication_info(node: RedisServer) -> Any:
    return execute_command(node, "INFO", "replication")


class _ReplicatedRedis(ABC):
    """`options` are passed to the `RedisServer` of every data node."""

    def __init__(self, **options: object) -> None:
        self.nodes: list[RedisServer] = []
        self._options = {"repl_diskless_sync_delay": 0, **options}
        self._cleanup = contextlib.ExitStack()

    @abstractmethod
    def _start_nodes(self) -> None: ...

    @abstractmethod
    def _has_converged(self) -> bool:
        """Returns whether all running processes agree on the masters, and those are running."""

    @abstractmethod
    def request_failover(self) -> RedisServer:
        """Starts a planned failover of a healthy master, and returns that master."""

    @property
    def running(self) -> list[RedisServer]:
        return [node for node in self.nodes if node.process.returncode is None]

    @property
    def masters(self) -> list[RedisServer]:
        return [node for node in self.running if _get_replication_info(node)["role"] == "master"]

    def force_failover(self, master: RedisServer | None = None) -> RedisServer:
        """Kills a master and waits until its replica has taken over. Returns the killed node."""
        master = master or self.masters[0]
        master.kill()
        wait_until_sync(self._has_converged, "a replica to take over")
        return master

    def wait_for_demotion(self, node: RedisServer) -> None:
        """Waits until a former master is a replica that has caught up."""
        self._wait_for_replica(node)
        wait_until_sync(self._has_converged, "the nodes to agree")

    def restart_as_replica(self, node: RedisServer) -> None:
        """Restarts a killed node and waits until it is a replica that has caught up."""
        node.start()
        self._wait_for_replica(node)

    def _wait_for_replica(self, node: RedisServer) -> None:
        node.process.wait_until(
            lambda: _get_replication_info(node).get("master_link_status") == "up",
            "a replica to catch up",
        )

    def _add_master_with_replicas(self) -> RedisServer:
        master = self._add_node()
        for replica in [self._add_node(replicaof=f"{LOOPBACK} {master.port}") for _ in range(2)]:
            self._wait_for_replica(replica)
        return master

    def _add_node(self, **options: object) -> RedisServer:
        self.nodes.append(self._cleanup.enter_context(RedisServer(**self._options, **options)))
        return self.nodes[-1]

    def __enter__(self) -> Self:
        with self._cleanup:
            self._start_nodes()
            wait_until_sync(self._has_converged, "the nodes to agree")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


class RedisReplicas(_ReplicatedRedis):
    """A master and two replicas, with no automatic failover."""

    def request_failover(self) -> RedisServer:
        """Sends `FAILOVER`, which demotes the master before it promotes a replica."""
        [master] = self.masters
        execute_command(master, "FAILOVER")
        wait_until_sync(lambda: self.masters not in ([], [master]), "a replica to take over")
        [successor] = self.masters
        for node in set(self.running) - {master, successor}:
            execute_command(node, "REPLICAOF", LOOPBACK, successor.port)
        return master

    def _start_nodes(self) -> None:
        self._add_master_with_replicas()

    def _has_converged(self) -> bool:
        masters = self.masters
        return len(masters) == 1 and have_replicas_caught_up(masters[0], len(self.running) - 1)


class RedisCluster(_ReplicatedRedis):
    """Three masters with one replica each."""

    MASTER_COUNT = 3

    @property
    def url(self) -> str:
        """The address of one running node, from which a client discovers the others."""
        return self.running[-1].url

    def request_failover(self, *options: str) -> RedisServer:
        """Sends `CLUSTER FAILOVER` to a master's replica. Returns that master."""
        master = self.masters[0]
        [replica] = [
            node
            for node in self.running
            if _get_replication_info(node).get("master_port") == master.port
        ]
        execute_command(replica, "CLUSTER FAILOVER", *options)
        return master

    def _start_nodes(self) -> None:
        for epoch in range(1, 2 * self.MASTER_COUNT + 1):
            node = self._add_node(
                cluster_enabled="yes",
                cluster_port=find_free_port(),
                cluster_node_timeout=FAILURE_TIMEOUT_MS,
                cluster_replica_validity_factor=0,
                # A replica that has received nothing is left out of CLUSTER SLOTS.
                repl_ping_replica_period=1,
            )
            execute_command(node, "CLUSTER SET-CONFIG-EPOCH", epoch)
            for peer in self.nodes[:-1]:
                execute_command(
                    node, "CLUSTER MEET", LOOPBACK, peer.port, peer.options["cluster-port"]
                )
        for index in range(self.MASTER_COUNT):
            first, end = (
                REDIS_CLUSTER_HASH_SLOTS * n // self.MASTER_COUNT for n in (index, index + 1)
            )
            execute_command(self.nodes[index], "CLUSTER ADDSLOTSRANGE", first, end - 1)
        wait_until_sync(self._has_converged, "the slots to be known")
        for master, replica in zip(self.nodes, self.nodes[self.MASTER_COUNT :], strict=False):
            execute_command(replica, "CLUSTER REPLICATE", execute_command(master, "CLUSTER MYID"))
            self._wait_for_replica(replica)

    def _wait_for_replica(self, node: RedisServer) -> None:
        super()._wait_for_replica(node)
        # Masters vote only for a node that they know to be a replica.
        address = f"{LOOPBACK}:{node.port}"
        wait_until_sync(
            lambda: all(
                "slave" in execute_command(peer, "CLUSTER NODES").get(address, {}).get("flags", "")
                for peer in self.running
            ),
            "every node to know the replica",
        )
        # A failover request or a vote is dropped on a cluster bus link that is still connecting.
        for peer in self.running:
            wait_until_sync(partial(self._is_linked, peer), "the cluster bus")

    def _is_linked(self, node: RedisServer) -> bool:
        """Returns whether `node` has a cluster bus link to every other running node."""
        peers = execute_command(node, "CLUSTER NODES")
        links = [peers[f"{LOOPBACK}:{peer.port}"] for peer in self.running if peer is not node]
        return all(link["connected"] and "fail" not in link["flags"] for link in links)

    def _has_converged(self) -> bool:
        ports = {node.port for node in self.running}
        return all(
            execute_command(node, "CLUSTER INFO")["cluster_state"] == "ok"
            and all(
                master[1] in ports for _, _, master, *_ in execute_command(node, "CLUSTER SLOTS")
            )
            for node in self.running
        )


class _Sentinel(RedisServer):
    def start(self) -> None:
        self._start_with_config("--sentinel")

    def get_master_info(self, service: str) -> Any:
        with self.create_client() as client:
            return client.sentinel_master(service, return_responses=True)


class RedisSentinels(_ReplicatedRedis):
    """A master and two replicas, which three Sentinels monitor under the name `service`."""

    service = "perdure"

    @property
    def url(self) -> str:
        hosts = ",".join(f"{LOOPBACK}:{sentinel.port}" for sentinel in self.sentinels)
        return f"redis+sentinel://{hosts}/{self.service}"

    def request_failover(self) -> RedisServer:
        """Sends `SENTINEL FAILOVER`. Returns the master, which is not told for about 10 s."""
        [master] = self.masters

        def try_failover() -> bool:
            # A Sentinel rejects it until it has current information on a replica.
            with contextlib.suppress(redis.ResponseError):
                return bool(execute_command(self.sentinels[0], "SENTINEL FAILOVER", self.service))
            return False

        wait_until_sync(try_failover, "a Sentinel to start the failover")
        return master

    def _start_nodes(self) -> None:
        master = self._add_master_with_replicas()
        options = {
            "sentinel monitor": f"{self.service} {LOOPBACK} {master.port} 2",
            "sentinel down-after-milliseconds": f"{self.service} {FAILURE_TIMEOUT_MS}",
            "sentinel failover-timeout": f"{self.service} {2 * FAILURE_TIMEOUT_MS}",
            "appendonly": "no",
        }
        self.sentinels = [self._cleanup.enter_context(_Sentinel(**options)) for _ in range(3)]

    def _has_converged(self) -> bool:
        ports = [node.port for node in self.masters]
        return all(
            [info["port"]] == ports and info["num-other-sentinels"] == info["num-slaves"] == 2
            for info in (sentinel.get_master_info(self.service) for sentinel in self.sentinels)
        )


@contextlib.contextmanager
def start_rabbit_cluster() -> Iterator[list[RabbitServer]]:
    """Yields three nodes, with the cluster settings that docs/transports.md lists."""
    config = {"cluster_partition_handling": "pause_minority", "net_ticktime": 10}
    with contextlib.ExitStack() as cleanup:
        seed_node = cleanup.enter_context(RabbitServer(config))
        peers = [cleanup.enter_context(RabbitServer(config, seed_node)) for _ in range(2)]
        seed_node.run_rabbitmqctl("await_online_nodes", "3", "--timeout", "60")
        yield [seed_node, *peers]


def join_urls(*urls: str) -> str:
    """Returns the first of `urls`, with the address of each as its host list."""
    addresses = [f"{LOOPBACK}:{URL(url).port}" for url in urls]
    return urls[0].replace(addresses[0], ",".join(addresses))
