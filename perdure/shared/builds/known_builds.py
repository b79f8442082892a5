"""The builds that a namespace has seen, their order, and the signatures that each accepts."""

from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.schema import check_arguments
from perdure.shared.protocol.builds import Manifest, SignatureKey, SignatureManifest, get_build_id
from perdure.shared.protocol.value_types import ActivitySpec, RunSpec, SignalData

# The number of the first build with the same code, and then that of the first with the same id too.
type Age = tuple[int, int]


class BuildEntry(Struct, array_like=True, gc=False):
    """A build has one entry for each role in which it has run."""

    key: str
    code_digest: str
    manifest_digest: str
    role: str = "decider"


class ClientSignature(Struct, array_like=True, gc=False):
    build_count: int  # how many builds had been announced when a client first used it
    manifest: SignatureManifest


@dataclass(slots=True)
class KnownBuilds:
    encoded_entries: list[bytes] = field(default_factory=list)
    entries: list[BuildEntry] = field(default_factory=list)  # in the order of announcement
    # By key. Builds that differ only in their libraries share a number, and so share new runs.
    numbers: dict[str, int] = field(default_factory=dict)
    # By key. Old code under a new id has the age of that code, so it has not removed anything.
    ages: dict[str, Age] = field(default_factory=dict)
    manifests: dict[str, Manifest] = field(default_factory=dict)  # by key; only recent and live
    roles: set[tuple[str, str]] = field(default_factory=set)  # each entry's key and role
    client_signatures: dict[tuple[str, str], list[ClientSignature]] = field(default_factory=dict)
    # The name of each signal handler, with its signature's digest and with "".
    signals: set[tuple[str, str]] = field(default_factory=set)
    _newest_by_workflow: dict[SignatureKey, str] = field(default_factory=dict)

    def replace_builds(
        self, encoded: list[bytes], entries: list[BuildEntry], by_digest: dict[str, Manifest]
    ) -> None:
        self.encoded_entries, self.entries = encoded, entries
        self.numbers, self.ages, self.manifests = {}, {}, {}
        self.roles = {(entry.key, entry.role) for entry in entries}
        first_numbers: dict[object, int] = {}
        for index, entry in enumerate(entries):
            number = first_numbers.setdefault((get_build_id(entry.key), entry.code_digest), index)
            self.numbers[entry.key] = number
            self.ages[entry.key] = first_numbers.setdefault(entry.code_digest, index), number
            if (manifest := by_digest.get(entry.manifest_digest)) is not None:
                self.manifests[entry.key] = manifest
        self._newest_by_workflow = {
            key: build
            for build in sorted(self.manifests, key=self.numbers.__getitem__)
            for key in self.manifests[build].signatures
            if key.kind == "workflow"
        }
        self.signals = {
            (key.name, digest)
            for manifest in by_digest.values()
            for key, signature in manifest.signatures.items()
            if key.kind == "signal"
            for digest in (signature.digest, "")
        }

    def check_signal(
        self, spec: RunSpec, live_builds: Iterable[str], signal: SignalData, signature_digest: str
    ) -> None:
        """Raises `PayloadError` unless a live build or the newest one may handle the signal."""
        if (manifests := self._list_current_manifests(spec, live_builds)) is None:
            return
        key = SignatureKey("signal", signal.name, spec.version, spec.name)
        signatures = [signature for m in manifests if (signature := m.signatures.get(key))]
        if not signatures:
            siblings = (
                k for m in manifests for k in m.signatures if k._replace(name=key.name) == key
            )
            names = ", ".join(sorted({sibling.name for sibling in siblings})) or "none"
            raise PayloadError(f"{spec.name} has no signal {signal.name!r} (it has: {names})")
        is_readable = not (signal.input or "").startswith("~")  # a codec's output, or a blob
        if is_readable and all(signature.digest != signature_digest for signature in signatures):
            _check_any_signature(signal.name, signatures, signal.input, bool(signature_digest))

    def accepts_input(self, spec: RunSpec, payload: str) -> bool:
        """Returns whether the newest build that has the workflow accepts `payload` by name."""
        key = SignatureKey("workflow", spec.name, spec.version)
        for manifest in self._list_current_manifests(spec, ()) or ():
            with suppress(PayloadError):
                _check_any_signature(spec.name, [manifest.signatures[key]], payload, False)
                return True
        return False

    def find_activity(self, name: str, version: str, builds: Container[str]) -> ActivitySpec | None:
        """Returns its options in the newest of `builds` that has it. Version "" matches any."""
        known = [build for build in reversed(self.manifests) if build in builds]
        for build in sorted(known, key=self.numbers.__getitem__, reverse=True):
            specs = self.manifests[build].activities.get(name, {})
            if version in specs or (specs and not version):
                return specs.get(version) or specs[next(reversed(specs))]
        return None

    def _list_current_manifests(
        self, spec: RunSpec, live_builds: Iterable[str]
    ) -> list[Manifest] | None:
        """Returns None if a build, such as one of release 0.1.0, does not describe the workflow."""
        key, manifests = SignatureKey("workflow", spec.name, spec.version), []
        for build in (self._newest_by_workflow.get(key, ""), *live_builds):
            manifest = self.manifests.get(build)
            if manifest is None or key not in manifest.signatures:
                return None
            manifests.append(manifest)
        return manifests


def _check_any_signature(
    name: str, signatures: list[SignatureManifest], payload: str | None, is_typed: bool
) -> None:
    """Raises the first signature's `PayloadError` if `payload` fits none of them.

    A sender that `is_typed` has its own definition, so an extra field is not a misspelled one.
    """
    errors = []
    for signature in signatures:
        text = signature.schema or "null"
        if is_typed:
            text = text.replace('"additionalProperties":false', '"additionalProperties":true')
        try:
            return check_arguments(name, msgspec.json.decode(text), payload)
        except PayloadError as error:
            errors.append(error)
    raise errors[0]
