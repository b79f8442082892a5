"""The pytest plugin."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:  # pytest evaluates annotations, so `testing.Environment` would load the engine
    from perdure.testing.time_skipping import Environment


@pytest.fixture
def perdure_env(
    request: pytest.FixtureRequest,
) -> Callable[..., contextlib.AbstractAsyncContextManager[Environment]]:
    """`perdure.testing.environment`. With no app, it runs the definitions in the test module."""
    from perdure.testing.time_skipping import environment

    return lambda *app, **options: environment(*(app or [request.module]), **options)
