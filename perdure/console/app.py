"""Builds the ASGI application from the routes, the static files and the middleware."""

import functools
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.openapi.utils import get_openapi
from msgspec import Struct
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from perdure.console import (
    cluster_routes,
    repair_routes,
    responses,
    run_routes,
    schedule_routes,
    stream_routes,
    workflow_routes,
)
from perdure.console.history_summary import HistorySummaryCache
from perdure.console.middleware import HEALTH_PATH, LOGIN_PATH, SecurityMiddleware
from perdure.console.parameters import OpenWaits, RequestModel
from perdure.console.sessions import Authenticator
from perdure.console.tokens import Role, Token
from perdure.starter import Client
from perdure.starter.visibility.graph_state import GraphReader

STATIC_DIRECTORY = Path(__file__).parent / "static"
MAX_BODY_BYTES = 8 * 1024 * 1024  # or twice the payload limit, if that is larger
MAX_CACHED_GRAPH_READERS = 4

router = responses.JsonRouter(tags=["service"])


class LoginRequest(RequestModel):
    token: str


class LoginResponse(Struct):
    session: str


class ServerInfo(Struct):
    namespace: str
    version: str
    protected: bool
    actor: str  # the name of the request's token
    role: Role


def create_app(
    client: Client, namespace: str, tokens: list[Token], open_waits: OpenWaits
) -> ASGIApp:
    @functools.lru_cache(MAX_CACHED_GRAPH_READERS)
    def get_graph_reader(workflow_id: str, run_id: str | None) -> GraphReader:
        return GraphReader(client.handle(workflow_id, run_id=run_id))

    # FastAPI's documentation pages are disabled, because they load scripts from other sites.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.client = client
    app.state.open_waits = open_waits
    app.state.history_summaries = HistorySummaryCache(client)
    app.state.get_graph_reader = get_graph_reader
    app.state.authenticator = Authenticator(client.store, tokens) if tokens else None
    app.state.describe_server = functools.partial(
        ServerInfo, namespace, version("perdure"), protected=bool(tokens)
    )
    for module in workflow_routes, run_routes, stream_routes, repair_routes, cluster_routes:
        app.include_router(module.router)
    app.include_router(schedule_routes.router)
    app.include_router(router)
    app.get("/", include_in_schema=False)(_get_index_page)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    for error_type in responses.HANDLED_ERRORS:
        app.add_exception_handler(error_type, responses.handle_error)
    max_body_bytes = max(MAX_BODY_BYTES, 2 * client.payload_processor.max_bytes)
    return SecurityMiddleware(app, app.state.authenticator, max_body_bytes)


async def _get_index_page() -> FileResponse:
    return FileResponse(STATIC_DIRECTORY / "index.html")


@router.get(HEALTH_PATH, name="health", openapi_extra={"security": []})
async def check_health() -> None:
    """Succeeds while the server is running."""


@router.post(LOGIN_PATH, name="log_in", openapi_extra={"security": []})
async def log_in(request: Request, body: LoginRequest) -> LoginResponse:
    """Exchanges the token for a session, which is accepted instead of the token for a week."""
    authenticator: Authenticator | None = request.app.state.authenticator
    if not (authenticator and (token := authenticator.find_token(body.token.strip().encode()))):
        raise HTTPException(401, "the token does not match any of the server's tokens")
    return LoginResponse(await authenticator.create_session(token))


@router.post("/api/logout", name="log_out")
async def log_out(request: Request) -> None:
    """Ends the session that the request sends, on every server of the namespace."""
    if request.auth.session_id is None:
        raise ValueError("only a session from /api/login can be logged out, and a token cannot")
    await request.app.state.authenticator.delete_session(request.auth)


@router.get("/api/about", name="about")
async def get_server_info(request: Request) -> ServerInfo:
    token = request.auth.token
    server_info: ServerInfo = request.app.state.describe_server(actor=token.name, role=token.role)
    return server_info


@router.get("/api/openapi.json", include_in_schema=False)
async def get_openapi_document(request: Request) -> dict[str, Any]:
    document = get_openapi(title="Perdure", version=version("perdure"), routes=request.app.routes)
    document["components"]["schemas"] |= responses.component_schemas
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"security": [{"token": []}]}
