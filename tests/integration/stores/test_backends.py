import asyncio
import traceback

import pytest

from perdure.shared import backends
from perdure.shared.config.settings import Settings
from perdure.shared.errors import SettingsError
from perdure.shared.storage.stores.redis_url import parse_redis_url
from perdure.shared.store import StoreError
from perdure.shared.transport import TransportError
from tests.support.managed_process import LOOPBACK, find_free_port
from tests.support.servers import RedisServer

# However one of these is parsed, it can address only a closed loopback port.
MALFORMED_URLS = [
    "{scheme}://127.0.0.1:s3cret/x@{host}",
    "{scheme}://127.0.0.1:{port}/s3cret@{host}",
    "{scheme}://127.0.0.1:s3cret#x@{host}",
    "{scheme}://127.0.0.1:s3cret?x@{host}",
    "{scheme}://user:s3cret@[{host}",
    "{scheme}://127.0.0.1:s3cret",
    "{scheme}://user:s3cret@",
    "{scheme}:/user:s3cret@{host}",
    "s3cret:s3cret@{host}",
    "http://user:s3cret@{host}",
]


def build_settings(template):
    port = find_free_port()
    urls = {
        f"{scheme}_url": template.format(scheme=scheme, host=f"{LOOPBACK}:{port}", port=port)
        for scheme in ("redis", "amqp")
    }
    return Settings(**urls)


async def collect_errors(settings, store_error_type, transport_error_type):
    """Returns the errors of opening the store and the transport, which must omit the password."""
    with pytest.raises(store_error_type) as store_raised:
        await backends.open_store(settings)
    with pytest.raises(transport_error_type) as transport_raised:
        await backends.create_transport(settings).open(["a"], print, print)
    errors = [store_raised.value, transport_raised.value]
    for error in errors:
        assert "s3cret" not in "".join(traceback.format_exception(error, limit=0))
    return [str(error) for error in errors]


@pytest.mark.parametrize("template", MALFORMED_URLS)
async def test_a_malformed_url_error_names_the_setting_and_omits_the_url(template):
    store_error, transport_error = await collect_errors(
        build_settings(template), SettingsError, SettingsError
    )
    assert "PERDURE_REDIS_URL" in store_error
    assert "PERDURE_AMQP_URL" in transport_error


async def test_an_unreachable_server_raises_and_logs_nothing(caplog):
    settings = build_settings("{scheme}://user:s3cret%2F@{host}")
    store_error, transport_error = await collect_errors(settings, StoreError, TransportError)
    assert store_error.startswith(f"cannot reach Redis at {LOOPBACK}")
    assert transport_error.startswith(f"cannot reach RabbitMQ at {LOOPBACK}")
    assert not caplog.text


async def test_a_server_with_another_protocol_is_reported():
    def send_http_response(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(send_http_response, LOOPBACK, port := find_free_port()):
        settings = build_settings(f"{{scheme}}://user:s3cret@{LOOPBACK}:{port}")
        try:
            store_error, transport_error = await collect_errors(
                settings, StoreError, TransportError
            )
        finally:
            for writer in writers:
                writer.close()
    assert "Protocol error" in store_error
    assert "protocol is not AMQP" in transport_error


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("/zero", "must be a number"),
        ("?sentinel_password=a&s3cret=b", "unknown option"),
        ("?wait_replicas=many", "wait_replicas"),
        ("?wait_replicas=-1", "wait_replicas"),
        ("?ssl_ca_certs=ca.pem", "must start with rediss"),
    ],
)
def test_an_invalid_redis_option_is_rejected(suffix, message):
    with pytest.raises(SettingsError, match=message) as raised:
        parse_redis_url(f"redis://localhost{suffix}")
    assert "s3cret" not in str(raised.value)


def test_a_sentinel_url_has_separate_sentinel_credentials():
    url = parse_redis_url("REDISS+SENTINEL://me:p%40ss@a,[::1]:7/my%20app/2?sentinel_password=pw")
    assert (url.seeds, url.service) == ([("a", 26379), ("::1", 7)], "my app")
    assert url.credentials == {"username": "me", "password": "p@ss", "db": 2}
    assert url.sentinel_credentials == {"username": None, "password": "pw"}
    assert url.tls["ssl_cert_reqs"] == "required"
    assert "p@ss" not in repr(url)


async def test_accept_data_loss_allows_a_server_that_is_not_durable():
    with RedisServer(appendonly="no") as server:
        urls = {"redis_url": server.url, "amqp_url": "amqp://unused"}
        store = await backends.open_store(Settings(**urls))
        with pytest.raises(SettingsError, match="appendonly"):
            await backends.require_durable(store, Settings(**urls))
        await backends.require_durable(store, Settings(**urls, accept_data_loss=True))
        await store.close()


@pytest.fixture
def fake_plugin(tmp_path, monkeypatch):
    (tmp_path / "fake_plugin.py").write_text(
        "def create(*arguments): return arguments\nasync def connect(*arguments): return arguments"
    )
    metadata = tmp_path / "fake_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: fake-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[perdure.transports]\nfake = fake_plugin:create\n"
        "[perdure.stores]\nfake = fake_plugin:create\nfake+async = fake_plugin:connect\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_an_installed_package_can_add_a_transport(fake_plugin):
    settings = Settings(redis_url="redis://unused", amqp_url="fake://host", namespace="shop")
    assert backends.create_transport(settings) == ("fake://host", "shop")


@pytest.mark.parametrize("url", ["fake://host", "fake+async://host"])
async def test_an_installed_package_can_add_a_store(fake_plugin, url):
    settings = Settings(store_url=url, amqp_url="amqp://unused", namespace="shop")
    assert await backends.open_store(settings) == (url, "shop")


async def test_an_unknown_store_scheme_lists_the_known_schemes(fake_plugin):
    with pytest.raises(SettingsError, match=r"PERDURE_STORE_URL must .* postgresql://.* fake://"):
        await backends.open_store(Settings(store_url="mysql://unused", amqp_url="amqp://unused"))


def test_store_url_replaces_redis_url():
    assert Settings(store_url="redis://a", amqp_url="amqp://b").redis_url == "redis://a"
    with pytest.raises(SettingsError, match="both set"):
        Settings(store_url="postgresql://a", redis_url="redis://a", amqp_url="amqp://b")
    with pytest.raises(SettingsError, match="PERDURE_AMQP_URL is not set"):
        Settings(store_url="postgresql://a")


@pytest.mark.parametrize("template", [*MALFORMED_URLS, "{scheme}://user:a@s3cret@{host}"])
async def test_a_malformed_postgres_url_error_names_the_setting_and_omits_the_url(template):
    port = find_free_port()
    url = template.format(scheme="postgresql", host=f"{LOOPBACK}:{port}", port=port)
    with pytest.raises(SettingsError, match="PERDURE_STORE_URL") as raised:
        await backends.connect_store(url, "default")
    assert "s3cret" not in "".join(traceback.format_exception(raised.value, limit=0))
