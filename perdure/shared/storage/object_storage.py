"""A namespace's directory on an fsspec file system: the base of the blob store and the archive."""

import asyncio
import contextlib
import os
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from urllib.parse import quote

from perdure.shared.errors import PerdureError, SettingsError, Unavailable

MAX_THREADS = 16
LOOKUP_TIMEOUT_S = 10.0  # for calls that transfer little data; a backend may retry for minutes
# On these, an upload is atomic, there are no directories, and `makedirs` creates the bucket.
OBJECT_STORE_PROTOCOLS = frozenset({"s3", "gs", "abfs", "oss", "oci"})


class ObjectStorage:
    """Errors name the setting and omit its URL, which may contain a password."""

    def __init__(self, setting: str, url: str, namespace: str) -> None:
        import fsspec

        try:
            self._filesystem, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            reason = str(error).replace(url, "the URL")
            advice = "; the extra is perdure[s3]" if "s3fs" in reason else ""
            raise SettingsError(f"{setting} cannot be used: {reason}{advice}") from None
        self._setting = setting
        self._root = f"{root.rstrip('/')}/{quote(namespace, safe='').replace('.', '%2E')}"
        self._is_local = getattr(self._filesystem, "local_file", False)
        protocol = getattr(
            self._filesystem, "fs", self._filesystem
        ).protocol  # `fs` if it is cached
        protocols = [protocol] if isinstance(protocol, str) else protocol
        self._is_object_store = not OBJECT_STORE_PROTOCOLS.isdisjoint(protocols)
        if self._is_object_store and self._root.startswith("/"):
            raise SettingsError(f"{setting} names no bucket; expected {protocols[0]}://BUCKET/PATH")
        self._is_bucket_checked = False
        self._semaphore = asyncio.Semaphore(MAX_THREADS)

    async def check_access(self) -> None:
        """Raises `Unavailable` if the storage is unreachable or its bucket does not exist."""

        def read_root_info() -> None:
            with contextlib.suppress(FileNotFoundError):  # nothing has been written yet
                self._filesystem.info(self._root)

        await self._run_lookup(read_root_info)

    async def _run_lookup[*Ts, T](self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                return await self._run_in_thread(function, *args)
        except TimeoutError:
            raise self._build_error(f"no response within {LOOKUP_TIMEOUT_S:g} s") from None

    async def _run_in_thread[*Ts, T](self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        """Uses its own daemon threads, so that calls that hang delay no other work and no exit."""
        loop, future = asyncio.get_running_loop(), Future[T]()
        future.set_running_or_notify_cancel()

        def run_function() -> None:
            try:
                self._check_bucket()
                future.set_result(function(*args))
            except BaseException as error:
                self._is_bucket_checked = False
                future.set_exception(error)
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(self._semaphore.release)

        await self._semaphore.acquire()
        threading.Thread(target=run_function, name="perdure-storage", daemon=True).start()
        try:
            return await asyncio.wrap_future(future)
        except PerdureError:
            raise
        except Exception as error:  # each fsspec backend raises its own exception types
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise self._build_error(reason) from error

    def _build_error(self, reason: str) -> Unavailable:
        return Unavailable(f"the storage at {self._setting} failed: {reason}")

    def _check_bucket(self) -> None:
        """Without this, a read from a missing bucket would look like a read of a missing file."""
        if self._is_object_store and not self._is_bucket_checked:
            bucket = self._root.partition("/")[0]
            try:
                with contextlib.suppress(PermissionError):  # access may be limited to a prefix
                    self._filesystem.info(bucket)
            except FileNotFoundError:
                raise self._build_error(f"the bucket {bucket!r} does not exist") from None
            self._is_bucket_checked = True

    def _create_directory(self, path: str) -> None:
        if not self._is_object_store:
            self._filesystem.makedirs(path, exist_ok=True)

    def _write_atomically(self, path: str, write: Callable[[str], object]) -> None:
        """`write` creates the file at the path that it is given."""
        if self._is_object_store:
            write(path)
            return
        partial_path = f"{path}.{secrets.token_hex(8)}.partial"
        try:
            write(partial_path)
            self._flush_to_disk(partial_path)
            self._filesystem.mv(partial_path, path)
        except Exception:
            with contextlib.suppress(OSError):
                self._filesystem.rm_file(partial_path)
            raise

    def _flush_to_disk(self, *paths: str) -> None:
        """Calls fsync on local files and directories, to match an object store's durability."""
        for path in paths if self._is_local else ():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
