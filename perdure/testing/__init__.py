"""Tests workflows on the real engine, in memory, with idle time skipped."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.testing.time_skipping import Environment, environment
else:

    def __getattr__(name: str) -> object:
        # Pytest imports this package for its plugin in every project, so import the engine lazily.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from perdure.testing import time_skipping

        return getattr(time_skipping, name)


__all__ = ["Environment", "environment"]
