"""Stores the announced builds and clients' signatures in the store's catalog, and loads them."""

import asyncio
from collections.abc import Collection, Iterable
from compression import zstd

import msgspec

from perdure.shared.builds.known_builds import BuildEntry, ClientSignature, KnownBuilds
from perdure.shared.builds.source_files import compute_digest
from perdure.shared.protocol import keys
from perdure.shared.protocol.builds import Announcement, Manifest, SignatureManifest
from perdure.shared.store import Store

# Besides those of live builds. A field that only earlier builds have is dropped, as a removed one.
MAX_LOADED_MANIFESTS = 64

_encode = msgspec.msgpack.Encoder().encode
_decode_entry = msgspec.msgpack.Decoder(BuildEntry).decode
_decode_manifest = msgspec.msgpack.Decoder(Manifest).decode
_decode_client_signature = msgspec.msgpack.Decoder(ClientSignature).decode


async def register_build(store: Store, announcement: Announcement, role: str) -> None:
    """Appends an entry, unless the build has one for `role`. Its first entry is its number."""
    digest = compute_digest(announcement.manifest)
    entry = BuildEntry(announcement.key, announcement.code_digest, digest, role)
    table_key = keys.build_manifest_key(digest)
    await store.swap(table_key, keys.MANIFEST_FIELD, None, announcement.manifest)
    while True:
        entries = await store.catalog(keys.BUILDS_KEY)
        if any((e.key, e.role) == (entry.key, role) for e in map(_decode_entry, entries.values())):
            return
        if await store.swap(keys.BUILDS_KEY, str(len(entries)), None, _encode(entry)):
            return


async def register_client_signature(
    store: Store, kind: str, name: str, manifest: SignatureManifest
) -> None:
    """Records a signature that may be newer than that of every decider."""
    table_key = keys.build_client_signatures_key(kind, name)
    if manifest.digest not in await store.catalog(table_key):
        record = ClientSignature(len(await store.catalog(keys.BUILDS_KEY)), manifest)
        await store.swap(table_key, manifest.digest, None, _encode(record))


async def load_builds(store: Store, known: KnownBuilds, live_keys: Collection[str] = ()) -> None:
    """Brings `known` up to date, and reads only the manifests that it lacks."""
    table = await store.catalog(keys.BUILDS_KEY)
    stored = [table[number] for number in sorted(table, key=int)]
    is_current = stored == known.encoded_entries
    entries = known.entries if is_current else list(map(_decode_entry, stored))
    if is_current and all(key in known.manifests or key not in known.numbers for key in live_keys):
        return
    recent = list(dict.fromkeys(e.manifest_digest for e in reversed(entries)))
    digests = {*recent[:MAX_LOADED_MANIFESTS]}
    digests.update(entry.manifest_digest for entry in entries if entry.key in live_keys)
    manifests = {e.manifest_digest: m for e in known.entries if (m := known.manifests.get(e.key))}
    missing = sorted(digests - manifests.keys())
    tables = await asyncio.gather(*(store.catalog(keys.build_manifest_key(d)) for d in missing))
    for digest, fields in zip(missing, tables, strict=True):
        if data := fields.get(keys.MANIFEST_FIELD):  # absent if its Redis node rolled back
            manifests[digest] = _decode_manifest(zstd.decompress(data))
    known.replace_builds(stored, entries, {d: m for d, m in manifests.items() if d in digests})


async def preview_build(store: Store, announcement: Announcement) -> KnownBuilds:
    """Returns the builds as they would be once `announcement` is deployed. Writes nothing."""
    await load_builds(store, known := KnownBuilds())
    manifests = {e.manifest_digest: m for e in known.entries if (m := known.manifests.get(e.key))}
    digest = compute_digest(announcement.manifest)
    manifests[digest] = _decode_manifest(zstd.decompress(announcement.manifest))
    entry = BuildEntry(announcement.key, announcement.code_digest, digest)
    known.replace_builds([], [*known.entries, entry], manifests)
    return known


async def load_client_signatures(
    store: Store, known: KnownBuilds, subjects: Iterable[tuple[str, str]]
) -> None:
    """`subjects` are pairs of a kind and a name."""
    for subject in subjects:
        table = await store.catalog(keys.build_client_signatures_key(*subject))
        known.client_signatures[subject] = list(map(_decode_client_signature, table.values()))
