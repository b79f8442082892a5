import msgspec
import pytest

from perdure.shared.storage.stores.redis_replicas import (
    ReplicaSet,
    ServerIdentity,
    parse_replica_addresses,
)

MASTER = ServerIdentity("m:1", "run-1", "history-1", None, has_transaction_log=False)
RECORD = ReplicaSet().reconcile(MASTER, ["a:1", "b:1"])
RESTARTED = MASTER._replace(run_id="run-2", replication_id="history-2")


@pytest.mark.parametrize(
    ("master", "required_count", "missing"),
    [
        pytest.param(MASTER, 2, ["a:1", "b:1"], id="same master"),
        pytest.param(RESTARTED, 2, ["a:1", "b:1"], id="restarted"),
        pytest.param(RESTARTED._replace(address="n:1"), 2, ["a:1", "b:1"], id="moved"),
        pytest.param(
            MASTER._replace(replication_id="history-2", promoted_from_id="history-1"),
            2,
            ["a:1", "b:1"],
            id="demoted and promoted without a sync",
        ),
        pytest.param(
            RESTARTED._replace(address="a:1", promoted_from_id="history-1"),
            1,
            ["b:1"],
            id="promoted",
        ),
        pytest.param(RESTARTED._replace(address="a:1"), 1, ["b:1"], id="promoted by a restart"),
        pytest.param(
            RESTARTED._replace(promoted_from_id="history-1"),
            1,
            ["a:1", "b:1"],
            id="promoted behind NAT",
        ),
    ],
)
def test_only_a_promotion_lowers_the_required_count(master, required_count, missing):
    record = RECORD.reconcile(master, [])
    assert (record.required_count, record.list_missing([])) == (required_count, missing)
    assert record.reconcile(master, []) == record


def test_a_replica_with_a_new_address_replaces_a_missing_one():
    record = RECORD.reconcile(MASTER, ["a:1", "c:1"])
    assert (record.required_count, record.addresses) == (2, ("a:1", "c:1"))


def test_a_former_master_does_not_replace_a_missing_replica():
    master = RESTARTED._replace(address="a:1", promoted_from_id="history-1")
    record = RECORD.reconcile(master, ["b:1"]).reconcile(master, ["m:1"])
    assert (record.required_count, record.list_missing(["m:1"])) == (2, ["b:1"])
    assert record.reconcile(master, ["m:1"]) == record


def test_a_former_master_that_was_replaced_is_not_counted_twice():
    master = RESTARTED._replace(address="a:1", promoted_from_id="history-1")
    record = RECORD.reconcile(master, ["b:1", "c:1"]).reconcile(master, ["b:1", "m:1"])
    assert (record.required_count, record.addresses) == (2, ("b:1", "m:1"))


def test_the_stored_field_names_are_pinned():
    assert msgspec.json.encode(RECORD) == (
        b'{"master_address":"m:1","master_run_id":"run-1","replication_id":"history-1",'
        b'"required_count":2,"addresses":["a:1","b:1"],"former_masters":[]}'
    )


def test_forgetting_one_replica_does_not_forget_another():
    record = RECORD.reconcile(MASTER, ["c:1"]).remove_replicas(["a:1"]).reconcile(MASTER, ["c:1"])
    assert (record.required_count, record.list_missing(["c:1"])) == (2, ["b:1"])


def test_replicas_behind_a_proxy_may_share_the_address_of_the_master():
    record = ReplicaSet().reconcile(MASTER, ["m:1", "m:1"]).reconcile(RESTARTED, ["m:1"])
    assert (record.required_count, record.list_missing(["m:1"])) == (2, ["m:1"])


def test_backup_tools_and_syncing_or_unresponsive_replicas_are_not_connected():
    info = {
        "slave0": "ip=a,port=1,state=online,offset=5,lag=1",
        "slave1": "ip=backup,port=0,state=online,offset=0,lag=0",
        "slave2": "ip=syncing,port=1,state=wait_bgsave,offset=0,lag=0",
        "slave3": "ip=unresponsive,port=1,state=online,offset=2,lag=3",
        "slave4": "ip=b,port=1,state=online,offset=10,lag=0,type=replica",
    }
    assert parse_replica_addresses(info) == ["b:1", "a:1"]
