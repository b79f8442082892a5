from contextlib import asynccontextmanager

import pytest

from perdure import testing


@pytest.fixture(params=["test kit", "embedded", "services"])
def any_engine(request):
    """Like `engine`, and also with the test kit."""

    @asynccontextmanager
    async def open_environment(*app, **options):
        async with testing.environment(*app, **options) as env:
            yield env.client

    if request.param == "test kit":
        return open_environment
    return request.getfixturevalue(f"{request.param}_engine")
