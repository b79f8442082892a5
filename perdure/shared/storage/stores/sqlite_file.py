"""Opens, creates and locks the embedded engine's file."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from perdure.shared.fork_safety import close_on_fork
from perdure.shared.store import StoreError

APPLICATION_ID = int.from_bytes(b"PRDR")
SCHEMA_VERSION = 1
BUSY_TIMEOUT_S = 2.0

# Tables that hold payloads keep their rowid: a search of a WITHOUT ROWID table reads every large
# row that it passes, and insertion order puts a commit's writes on fewer pages.
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE fences (
    namespace TEXT, shard INTEGER, fence BLOB NOT NULL,
    PRIMARY KEY (namespace, shard)
) WITHOUT ROWID;
CREATE TABLE logs (
    namespace TEXT, shard INTEGER, key TEXT, stop INTEGER, entries BLOB NOT NULL,
    PRIMARY KEY (namespace, shard, key, stop)
);
CREATE TABLE fields (
    namespace TEXT, shard INTEGER, key TEXT, name TEXT, value BLOB NOT NULL,
    PRIMARY KEY (namespace, shard, key, name)
);
CREATE TABLE indexes (
    namespace TEXT, shard INTEGER, key TEXT, entry BLOB,
    PRIMARY KEY (namespace, shard, key, entry)
) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class StoreLockedError(StoreError):
    """Another engine holds the file's lock."""


class StoreMissingError(StoreError):
    """No engine has created the file."""


def connect_memory() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", autocommit=True, check_same_thread=False)
    db.executescript(SCHEMA)
    return db


def connect_file(path: Path, create: bool, cleanup: contextlib.ExitStack) -> sqlite3.Connection:
    """With `create`, also acquires the lock. Closing `cleanup` disconnects, then unlocks."""
    if path.is_dir():
        raise StoreError(f"{path} is a directory, not a database file")
    if create:
        try:
            cleanup.enter_context(lock_file(f"{path}.lock", fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise StoreLockedError(f"another Perdure engine is running on {path}") from None
        # Only a new file is opened here: closing any descriptor drops SQLite's own locks.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    elif not path.exists():
        raise _build_missing_error(path)
    db = sqlite3.connect(
        f"file://{quote(os.fsencode(path))}?mode=rw",  # as_uri() would import all of urllib
        uri=True,
        timeout=BUSY_TIMEOUT_S,
        autocommit=True,
        check_same_thread=False,
    )
    cleanup.callback(db.close)
    is_empty = _check_format(db, path)
    if is_empty and not create:
        raise _build_missing_error(path)
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
    if create:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA cache_size = -32768")
        db.execute("PRAGMA wal_autocheckpoint = 4000")
        db.execute("PRAGMA journal_size_limit = 33554432")
        if is_empty:
            db.executescript(SCHEMA)
    return db


def _build_missing_error(path: Path) -> StoreMissingError:
    return StoreMissingError(
        f"there is no Perdure database at {path}; start `perdure dev`, set PERDURE_DB, "
        "or set PERDURE_REDIS_URL and PERDURE_AMQP_URL"
    )


@contextlib.contextmanager
def lock_file(path: str, operation: int) -> Iterator[None]:
    """Holds a `flock` lock, which ends with this process even if a forked child outlives it."""
    with contextlib.ExitStack() as cleanup:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        cleanup.callback(os.close, descriptor)
        cleanup.callback(close_on_fork(descriptor))
        fcntl.flock(descriptor, operation)
        # A child that has only just been forked still shares the descriptor.
        cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _check_format(db: sqlite3.Connection, path: Path) -> bool:
    """Returns whether the database is empty. It only reads, so a rejected file is unmodified."""
    application_id, version, object_count = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not application_id and not object_count:
        return True
    if application_id != APPLICATION_ID:
        raise StoreError(f"{path} is another program's SQLite database")
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"{path} is in format {version} and this release reads format {SCHEMA_VERSION}; "
            "upgrade Perdure"
        )
    return False
