"""The client and its handles."""

from perdure.starter.client import Client
from perdure.starter.handle import Handle
from perdure.starter.sync import SyncClient, SyncHandle, SyncUpdateHandle
from perdure.starter.updates import UpdateHandle

__all__ = ["Client", "Handle", "SyncClient", "SyncHandle", "SyncUpdateHandle", "UpdateHandle"]
