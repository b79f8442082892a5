import asyncio
import os
import re
from functools import partial

import httpx
import pytest

from perdure.console import sessions
from perdure.console.app import MAX_BODY_BYTES
from perdure.engine.http_server import create_listener
from perdure.shared.errors import SettingsError
from tests.integration.console.conftest import TOKEN, serve_console
from tests.support.managed_process import LOOPBACK
from tests.support.processes import Processes
from tests.support.raw_http import send_as_user

PUBLIC_PATHS = {"/healthz", "/api/login"}


def build_auth_header(credential):
    return {"Authorization": f"Bearer {credential}"}


async def test_with_a_token_every_request_requires_it(client):
    async with serve_console(client, TOKEN) as http:
        assert (await http.get("api/openapi.json")).status_code == 401
        paths = (await http.get("api/openapi.json", headers=build_auth_header(TOKEN))).json()[
            "paths"
        ]
        assert len(paths) > 20
        for path in paths.keys() - PUBLIC_PATHS:
            for method in paths[path]:
                for headers in {}, build_auth_header("wrong"), build_auth_header("9999999999.00"):
                    response = await http.request(method, path, headers=headers)
                    assert response.status_code == 401, path
        assert (await http.get("%61pi/runs")).status_code == 404
        assert (await http.get("healthz")).status_code == 200
        other_host_headers = build_auth_header(TOKEN) | {"Host": "perdure.example"}
        assert (await http.get("api/runs", headers=other_host_headers)).status_code == 200


async def test_a_session_replaces_the_token_until_it_expires(client, monkeypatch):
    async with serve_console(client, TOKEN) as http:

        async def log_in(token):
            return (await http.post("api/login", json={"token": token})).json().get("session")

        assert await log_in("wrong") is None
        session = await log_in(TOKEN)
        assert (await http.get("api/runs", headers=build_auth_header(session))).status_code == 200
        assert await log_in(session) is None
        monkeypatch.setattr(sessions, "SESSION_TTL_S", -1)
        assert (
            await http.get("api/runs", headers=build_auth_header(await log_in(TOKEN)))
        ).status_code == 401


async def test_cross_site_requests_and_other_hosts_are_rejected(http):
    own_origin = str(http.base_url).rstrip("/")
    for headers, status in [
        ({"Origin": own_origin}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
    ]:
        assert (await http.get("api/runs", headers=headers)).status_code == status, headers
    assert (await http.post("api/runs", data={"workflow": "Cart"})).status_code == 415


async def test_bodies_are_limited_whether_or_not_they_declare_a_length(http):
    async def iter_chunks():
        yield b" " * (MAX_BODY_BYTES + 1)

    for content in b" " * (MAX_BODY_BYTES + 1), iter_chunks():
        headers = {"Content-Type": "application/json"}
        assert (await http.post("api/runs", content=content, headers=headers)).status_code == 413


async def test_responses_have_a_content_security_policy_and_other_paths_are_not_served(http):
    for path in "", "static/main.js", "api/runs":
        policy = (await http.get(path)).raise_for_status().headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
    for path in "docs", "redoc", "static/%2e%2e/app.py":
        assert (await http.get(path)).status_code == 404


def test_any_address_but_loopback_needs_a_token():
    with pytest.raises(SettingsError, match="needs PERDURE_TOKEN"):
        create_listener("0.0.0.0", 0, has_secret=False)


@pytest.fixture
def local_processes(tmp_path):
    with Processes({}, cwd=tmp_path) as processes:
        yield processes


def test_dev_requires_a_persistent_token_and_falls_back_to_a_free_port(local_processes):
    get = partial(httpx.get, trust_env=False)
    tokens = set()
    with create_listener(LOOPBACK, 0, has_secret=False) as listener:
        for _ in range(2):
            dev = local_processes.start(
                "dev", "tests.integration.console.app", "--port", listener.getsockname()[1]
            )
            dev.wait_for_log("ready on")
            url, token = re.search(r"Console: (\S+)#token=(\S+)", dev.log).groups()
            assert get(f"{url}api/runs").status_code == 401
            assert get(f"{url}api/runs", headers=build_auth_header(token)).status_code == 200
            assert dev.stop() == 0
            tokens.add(token)
    assert len(tokens) == 1


def test_without_the_web_extra_serve_fails_with_a_hint_and_dev_continues(local_processes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['fastapi'] = None")
    python_path = f"{tmp_path}:{local_processes.env['PYTHONPATH']}"
    dev = local_processes.start("dev", "tests.integration.console.app", PYTHONPATH=python_path)
    serve = local_processes.start("serve", PYTHONPATH=python_path)
    assert serve.wait() == 1
    assert "perdure[web]" in serve.log
    dev.wait_for_log("ready on")
    assert "perdure[web]" in dev.log


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another user")
@pytest.mark.parametrize(
    ("token", "uid", "status"), [(None, 0, 200), (None, 4321, 403), (TOKEN, 4321, 200)]
)
@pytest.mark.parametrize("host", [LOOPBACK, f"::ffff:{LOOPBACK}"])  # Java connects to the second.
async def test_another_local_user_needs_the_token(client, token, uid, status, host):
    async with serve_console(client, token) as http:
        request = f"GET /api/runs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}"
        response = await asyncio.to_thread(send_as_user, uid, (host, http.base_url.port), request)
    assert response.startswith(b"HTTP/1.1 %d" % status)
