import asyncio
import time
import traceback

import aio_pika
import pytest

from perdure.shared.messaging.transports import amqp_connection, rabbitmq
from perdure.shared.messaging.transports.rabbitmq import RabbitTransport, build_exchange_name
from perdure.shared.transport import TransportError
from perdure.testing.contracts import TransportContract
from tests.support.polling import wait_until
from tests.support.proxy import Proxy
from tests.support.replicated import join_urls
from tests.support.tls_servers import SecureRabbitServer


class TestRabbit(TransportContract):
    @pytest.fixture
    def new_transport(self, amqp_url):
        return lambda namespace: RabbitTransport(amqp_url, namespace)


async def assert_recovers(role):
    await role.wait_for_reconnect()
    role.send("role", b"again")
    assert await role.receive() == b"again"


@pytest.fixture
def short_heartbeat(monkeypatch):
    monkeypatch.setattr(rabbitmq, "AMQP_HEARTBEAT_S", 1)
    monkeypatch.setattr(rabbitmq, "HEALTH_CHECK_INTERVAL_S", 0.3)


async def test_a_reconnect_leaks_no_task(amqp_url, namespace, open_peer, caplog):
    with Proxy(amqp_url) as proxy:
        tasks = asyncio.all_tasks()
        role = await open_peer(RabbitTransport(proxy.url, namespace), "role")
        proxy.drop_connections(reject_new=True)
        await wait_until(lambda: "retrying" in caplog.text)
        role.send("role", b"dropped")
        proxy.restore_connectivity()
        await assert_recovers(role)
        await role.transport.close()
    await wait_until(lambda: asyncio.all_tasks() <= tasks)
    assert {record.name for record in caplog.records} == {"perdure"}


async def test_a_url_with_several_nodes_fails_over_in_order(
    amqp_url, namespace, open_peer, monkeypatch
):
    monkeypatch.setattr(rabbitmq, "HANDSHAKE_TIMEOUT_S", 1)
    with Proxy(amqp_url) as first, Proxy(amqp_url) as second, Proxy(amqp_url) as third:
        url = join_urls(first.url, second.url, third.url)
        first.black_hole()
        role = await open_peer(RabbitTransport(url, namespace), "role")
        assert role.transport.peer_name.endswith(f":{second.port}")
        second.drop_connections(reject_new=True)
        await assert_recovers(role)
        assert role.transport.peer_name.endswith(f":{third.port}")
        await role.transport.close()
        for proxy in first, third:
            proxy.drop_connections(reject_new=True)
        with pytest.raises(TransportError, match=f"{first.port}.*{second.port}.*{third.port}"):
            await open_peer(RabbitTransport(url, namespace), "role")


async def test_an_unresponsive_broker_times_out_with_a_bounded_buffer(
    amqp_url, namespace, open_peer, caplog, short_heartbeat, monkeypatch
):
    monkeypatch.setattr(amqp_connection, "MAX_BUFFER_BYTES", 1_000_000)
    with Proxy(amqp_url) as proxy:
        role = await open_peer(RabbitTransport(proxy.url, namespace), "role")
        proxy.black_hole()
        for _ in range(100):
            role.send("unused", bytes(500_000))
        assert 0 < role.transport._outbound._socket.get_write_buffer_size() < 2_000_000
        await wait_until(lambda: "heartbeat timeout" in caplog.text)
        proxy.restore_connectivity()
        await assert_recovers(role)
        await role.transport.close()


async def test_a_connection_that_carries_only_messages_stays_open(
    amqp_url, namespace, open_peer, caplog, short_heartbeat
):
    role = await open_peer(RabbitTransport(amqp_url, namespace), "role")
    for _ in range(40):
        role.send("role", b"busy")
        await asyncio.sleep(0.1)
    assert not caplog.text


async def test_a_blocked_event_loop_causes_no_heartbeat_timeout(
    amqp_url, namespace, open_peer, caplog, monkeypatch
):
    monkeypatch.setattr(rabbitmq, "HEALTH_CHECK_INTERVAL_S", 0.25)
    role = await open_peer(RabbitTransport(amqp_url, namespace), "role")
    await asyncio.sleep(0)
    time.sleep((rabbitmq.MAX_IDLE_CHECKS + 1) * rabbitmq.HEALTH_CHECK_INTERVAL_S)
    role.send("role", b"unblocked")
    assert await role.receive() == b"unblocked"
    assert not caplog.text


async def test_a_deleted_exchange_is_declared_again(amqp_url, namespace, open_peer):
    role = await open_peer(RabbitTransport(amqp_url, namespace), "role")
    async with await aio_pika.connect(amqp_url) as connection:
        await (await connection.channel()).exchange_delete(build_exchange_name(namespace))
    role.send("role", b"dropped")
    await assert_recovers(role)


async def test_the_dead_letter_queue_keeps_the_latest_frames(amqp_url, namespace, open_peer):
    role = await open_peer(RabbitTransport(amqp_url, namespace), "role")
    for number in range(1_005):
        role.transport.set_aside(b"%d" % number)
    await role.transport.close()
    async with await aio_pika.connect(amqp_url) as connection, connection.channel() as channel:
        queue = await channel.get_queue(f"perdure.{namespace}.rejected")
        assert queue.declaration_result.message_count == 1_000
        assert (await queue.get(no_ack=True)).body == b"5"
        await queue.delete(if_unused=False, if_empty=False)


async def test_a_receiver_that_raises_loses_only_that_frame(amqp_url, namespace, caplog):
    quotients = []
    transport = RabbitTransport(amqp_url, namespace)
    await transport.open(["role"], lambda frame: quotients.append(6 // int(frame)), print)
    for frame in b"0", b"2":
        transport.send("role", frame)
    await wait_until(lambda: quotients == [3])
    await transport.close()
    assert "ZeroDivisionError" in caplog.text


@pytest.fixture(scope="module")
def broker():
    """A broker is slow to start, so the TLS tests and the fault tests share one."""
    with SecureRabbitServer() as server:
        yield server


async def test_a_wrong_password_or_certificate_is_reported(broker, open_peer, caplog):
    caplog.set_level("DEBUG")
    for url, message in [
        (broker.url.replace("s3cret", "s3cret-wrong"), "Login was refused"),
        (broker.url.partition("?")[0], "certificate verify failed"),
        (broker.url.replace("/?", "/absent?"), "vhost absent not found"),
    ]:
        with pytest.raises(TransportError, match=message) as raised:
            await open_peer(RabbitTransport(url), "role")
        assert "s3cret" not in "".join(traceback.format_exception(raised.value, limit=0))
    await open_peer(RabbitTransport(broker.url), "role")
    assert "s3cret" not in caplog.text


async def test_an_alarm_drops_frames_and_ends_as_a_reconnect(broker, open_peer, caplog):
    role = await open_peer(RabbitTransport(broker.url), "role")
    await asyncio.to_thread(broker.set_memory_alarm, True)
    await wait_until(lambda: role.send("unused", b"probe") or "memory or disk alarm" in caplog.text)
    role.send("role", b"dropped")
    await open_peer(RabbitTransport(broker.url), "second")
    await asyncio.to_thread(broker.set_memory_alarm, False)
    await assert_recovers(role)


async def test_a_transport_reconnects_after_a_restart_and_a_wipe(broker, open_peer):
    role = await open_peer(RabbitTransport(broker.url), "role")
    for inject_fault in broker.restart, broker.wipe_data:
        await asyncio.to_thread(inject_fault)
        await assert_recovers(role)
