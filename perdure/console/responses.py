"""JSON responses, their OpenAPI schemas, and the HTTP status of each exception type."""

import functools
import json
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from perdure.shared import errors
from perdure.shared.payloads.codec import numbers
from perdure.shared.storage.store_reader import UnsupportedFormatError
from perdure.shared.store import StoreError
from perdure.shared.transport import TransportError

# An exception has the status of its nearest base class in this table.
ERROR_STATUSES: dict[type[Exception], int] = {
    ValueError: 400,
    TypeError: 400,
    OverflowError: 400,
    errors.PayloadError: 400,
    errors.GraphError: 400,
    errors.InvalidCursor: 400,
    errors.UnknownWorkflow: 400,
    errors.WorkflowNotFound: 404,
    errors.PerdureError: 409,
    errors.Failure: 422,
    errors.ActivityError: 422,
    errors.ChildError: 422,
    errors.RemoteError: 422,
    errors.QueryFailed: 422,
    errors.SignalRejected: 422,
    errors.UpdateRejected: 422,
    errors.WorkflowFailed: 422,
    errors.WorkflowCancelled: 422,
    errors.WorkflowStuck: 422,
    ExceptionGroup: 422,
    TimeoutError: 422,
    errors.LimitExceeded: 429,
    errors.Unavailable: 503,
    StoreError: 503,
    TransportError: 503,
    UnsupportedFormatError: 503,
    errors.OutcomeUnknown: 504,
}
HANDLED_ERRORS = (*ERROR_STATUSES, HTTPException, RequestValidationError)


class ErrorResponse(Struct):
    """`error` is the name of the exception that the Python client would raise."""

    error: str
    message: str
    position: int | msgspec.UnsetType = msgspec.UNSET  # in `where`, for an InvalidExpression


class OkResponse(Struct):
    ok: bool = True


class ResultResponse(Struct):
    result: Any


component_schemas: dict[str, Any] = {}  # The OpenAPI schema of every response type, by name.


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class ExactNumberRequest(Request):
    async def json(self) -> Any:
        return json.loads(await self.body(), parse_float=numbers.parse_float_literal)


class ExactNumberRoute(APIRoute):
    """Preserves every digit of the numbers in a body, since a parameter may be a `Decimal`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            return await default_handler(ExactNumberRequest(request.scope, request.receive))

        return handle_request


class JsonRouter(APIRouter):
    """Routes to functions that return a msgspec struct, or None for an `OkResponse`.

    FastAPI encodes and describes only pydantic's types, so this does both from the return
    annotation. A route's `name` is public, because its OpenAPI operation id starts with it.
    """

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        @functools.wraps(endpoint)
        async def call_endpoint(**arguments: Any) -> Response:
            return JsonResponse(await endpoint(**arguments) or OkResponse())

        success = describe_response("Success", endpoint.__annotations__["return"] or OkResponse)
        error = describe_response("An error", ErrorResponse)
        options |= {"response_model": None, "responses": {200: success, "default": error}}
        options["route_class_override"] = ExactNumberRoute
        super().add_api_route(path, call_endpoint, **options)


def describe_response(description: str, body_type: type) -> dict[str, Any]:
    reference = "#/components/schemas/{name}"
    [schema], components = msgspec.json.schema_components([body_type], ref_template=reference)
    component_schemas.update(components)
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def create_error_response(status: int, message: str, name: str | None = None) -> JsonResponse:
    """`name` defaults to that of the HTTP status, such as "BadRequest"."""
    name = name or HTTPStatus(status).name.title().replace("_", "")
    body = ErrorResponse(name, message.encode(errors="backslashreplace").decode())
    return JsonResponse(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"]))
        if detail["type"] == "json_invalid":
            location = f"body, character {detail['loc'][-1]}"
        return create_error_response(400, f"{location}: {detail['msg']}")
    if isinstance(error, HTTPException):
        return create_error_response(error.status_code, error.detail)
    if isinstance(error, errors.InvalidExpression):
        return JsonResponse(ErrorResponse(type(error).__name__, str(error), error.position), 400)
    status = next(ERROR_STATUSES[base] for base in type(error).__mro__ if base in ERROR_STATUSES)
    return create_error_response(status, str(error), type(error).__name__)
