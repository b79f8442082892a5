"""Contract tests that every transport or store must pass. They need pytest and pytest-asyncio."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.store", f"{__name__}.transport")

from perdure.testing.contracts.store import StoreContract  # noqa: E402
from perdure.testing.contracts.transport import TransportContract  # noqa: E402

__all__ = ["StoreContract", "TransportContract"]
