"""Stores payloads that exceed the payload limit on any fsspec file system.

    <url>/<namespace>/<writer>/<sha256>/data
    <url>/<namespace>/<writer>/<sha256>/reader-<workflow>

Paths contain hashes of workflow ids. A reference can be copied from one history to another, so each
workflow that has it writes an empty reader file. Removing the last reader file deletes the data.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

from perdure.shared.errors import PayloadError
from perdure.shared.storage.object_storage import ObjectStorage

BLOB_PREFIX = "~blob:"
REFERENCE_PATTERN = re.compile(rf"{BLOB_PREFIX}([0-9a-f]{{32}}/([0-9a-f]{{64}}))")


def _hash_id(workflow_id: str) -> str:
    return sha256(workflow_id.encode()).hexdigest()[:32]


class BlobStore(ObjectStorage):
    def __init__(self, url: str, namespace: str) -> None:
        super().__init__("PERDURE_BLOB_URL", url, namespace)

    async def put(self, data: bytes, writer_id: str, reader_ids: Iterable[str]) -> str:
        """Returns the reference to the blob."""
        return await self._run_in_thread(self._put, data, writer_id, {writer_id, *reader_ids})

    async def get(self, reference: str, reader_id: str | None) -> bytes:
        return await self._run_in_thread(self._get, reference, reader_id)

    async def release(self, reader_id: str, references: Iterable[str]) -> None:
        for reference in sorted(filter(REFERENCE_PATTERN.fullmatch, references)):
            await self._run_in_thread(self._release, reference, reader_id)

    def _put(self, data: bytes, writer_id: str, reader_ids: set[str]) -> str:
        path = f"{_hash_id(writer_id)}/{sha256(data).hexdigest()}"
        directory = f"{self._root}/{path}"
        self._create_directory(directory)
        for reader_id in sorted(reader_ids):
            self._filesystem.pipe_file(f"{directory}/reader-{_hash_id(reader_id)}", b"")
        self._write_atomically(
            f"{directory}/data", lambda target: self._filesystem.pipe_file(target, data)
        )
        self._flush_to_disk(directory, os.path.dirname(directory), self._root)
        return BLOB_PREFIX + path

    def _get(self, reference: str, reader_id: str | None) -> bytes:
        if (match := REFERENCE_PATTERN.fullmatch(reference)) is None:
            expected = f"{BLOB_PREFIX}<writer>/<sha256>"
            raise PayloadError(f"the blob reference {reference[:120]!r} does not match {expected}")
        directory = f"{self._root}/{match[1]}"
        try:
            data: bytes = self._filesystem.cat_file(f"{directory}/data")
        except FileNotFoundError:
            advice = "is PERDURE_BLOB_URL the same everywhere?"
            raise PayloadError(f"the blob {match[1]} is missing; {advice}") from None
        if sha256(data).hexdigest() != match[2]:
            raise PayloadError(f"the blob {match[1]} has changed since it was written")
        if reader_id is not None:
            reader_path = f"{directory}/reader-{_hash_id(reader_id)}"
            if not self._filesystem.exists(reader_path):
                self._filesystem.pipe_file(reader_path, b"")
        return data

    def _release(self, reference: str, reader_id: str) -> None:
        directory = f"{self._root}/{reference.removeprefix(BLOB_PREFIX)}"
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(f"{directory}/reader-{_hash_id(reader_id)}")
        with suppress(FileNotFoundError):
            paths = self._filesystem.ls(directory, detail=False)
            if not any(path.rpartition("/")[2].startswith("reader-") for path in paths):
                self._filesystem.rm(directory, recursive=True)
                if self._is_local:
                    with suppress(OSError):  # The writer's directory still has other blobs.
                        self._filesystem.rmdir(directory.rpartition("/")[0])
