import contextlib

import pytest

from perdure.testing.contracts.transport import Peer


@pytest.fixture
async def open_peer():
    async with contextlib.AsyncExitStack() as cleanup:

        async def open_peer(transport, *addresses):
            peer = Peer(transport)
            await peer.open(*addresses)
            cleanup.push_async_callback(transport.close)
            return peer

        yield open_peer
