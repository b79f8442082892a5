"""Opens the store and chooses the transport, for the services or for an embedded file."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from perdure.engine.leader_election import LeaderElection
from perdure.shared.backends import create_transport, open_store
from perdure.shared.config.settings import Settings
from perdure.shared.errors import SettingsError, Unavailable
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.runtime import Runtime
from perdure.shared.storage.store_reader import UnsupportedFormatError
from perdure.shared.store import Store, StoreError
from perdure.shared.transport import Transport, TransportError


@dataclass(frozen=True, slots=True)
class Backend:
    settings: Settings
    store: Store
    create_transport: Callable[[], Transport]  # each role needs its own
    payload_processor: PayloadProcessor
    runtime: Runtime
    election: LeaderElection | None = None  # only for an embedded file


_hosting_loops: dict[LeaderElection, tuple[str, asyncio.AbstractEventLoop]] = {}  # with the file


def get_hosting_loop(db: str) -> asyncio.AbstractEventLoop | None:
    """Returns the event loop of this process's engine that is the leader of the file `db`."""
    entries = _hosting_loops.copy().items()
    return next((loop for engine, (path, loop) in entries if path == db and engine.is_leader), None)


@contextlib.contextmanager
def translate_connection_errors() -> Iterator[None]:
    """Converts the internal errors of a failed first connection to public exceptions."""
    try:
        yield
    except (StoreError, TransportError) as error:
        raise Unavailable(str(error)) from None
    except UnsupportedFormatError as error:
        raise SettingsError(str(error)) from None


@contextlib.asynccontextmanager
async def open_backend(settings: Settings, *, on_demand: bool = False) -> AsyncIterator[Backend]:
    """Creates an embedded file if it is missing, and ensures that it has a leader until exit.

    With `on_demand`, the file must exist, and the caller joins the election when it needs a leader.
    """
    runtime, payload_processor = Runtime(), PayloadProcessor.from_settings(settings)
    async with contextlib.AsyncExitStack() as stack:
        election = None
        with translate_connection_errors():
            if not settings.uses_services:
                if settings.db == ":memory:":
                    raise SettingsError("db must be a file, got ':memory:'; use perdure.testing")
                # The working directory may change before this process becomes the leader.
                settings = replace(settings, db=str(Path(settings.db).expanduser().resolve()))
                election = LeaderElection(settings, runtime, create_file=not on_demand)
                if not on_demand:
                    await stack.enter_async_context(election.ensure_leader())
                    await election.wait_for_leader()
                    _hosting_loops[election] = settings.db, asyncio.get_running_loop()
                    stack.callback(_hosting_loops.pop, election)
            store = await open_store(settings)
        stack.push_async_callback(store.close)
        transport = election.create_transport if election else lambda: create_transport(settings)
        yield Backend(settings, store, transport, payload_processor, runtime, election)
