"""A client's use of the announced builds: it adds its own signatures, and checks against theirs."""

import asyncio

from perdure.shared.builds import catalog
from perdure.shared.builds.known_builds import KnownBuilds
from perdure.shared.definitions import Handler, WorkflowDefinition
from perdure.shared.errors import PayloadError, SignalRejected
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.builds import SignatureKey
from perdure.shared.protocol.requests import AnyRequest, Signal, Start
from perdure.shared.protocol.value_types import OPEN_STATUSES, RunSpec, SignalData
from perdure.shared.storage.store_reader import StoreReader
from perdure.starter.storage.retrying_store import retry_store_call

type Target = WorkflowDefinition | Handler


class SignatureCatalog:
    def __init__(self, reader: StoreReader, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._reader = reader
        self._known = KnownBuilds()
        self._registered: set[Signature] = set()
        self._lock = asyncio.Lock()

    def needs_registration(self, target: Target) -> bool:
        return target.function is not None and target.signature not in self._registered

    async def register_signature(self, target: Target) -> None:
        """A client may be deployed first, and a decider must not drop the fields that it adds."""
        async with self._lock:
            if not self.needs_registration(target):
                return
            signature = target.signature
            is_built_in = getattr(target.function, "__module__", "").startswith("perdure.")
            if signature.parameters and not is_built_in:
                kind = target.kind
                args = self._reader.store, kind, target.name, signature.build_manifest()
                await retry_store_call(
                    lambda: catalog.register_client_signature(*args), self._timeout_s
                )
            self._registered.add(signature)

    async def accepts_input(self, spec: RunSpec, payload: str) -> bool:
        await catalog.load_builds(self._reader.store, self._known)
        return self._known.accepts_input(spec, payload)

    async def check_signal(self, request: AnyRequest) -> None:
        """Checks the arguments of a signal in place of a coordinator, which cannot decode them."""
        if type(request) is Start and request.signal is not None:
            signal, digest = request.signal, request.signal_signature_digest
        elif type(request) is Signal:
            signal, digest = SignalData(request.name, request.input), request.signature_digest
        else:
            return
        if digest and (signal.name, digest) in self._known.signals:
            return
        if type(request) is Start:
            spec = request.workflow
        elif (
            run := await self._reader.get_run(request.workflow_id)
        ) and run.status in OPEN_STATUSES:
            spec = run.workflow
        else:
            return
        await catalog.load_builds(self._reader.store, self._known)
        key = SignatureKey("signal", signal.name, spec.version, spec.name)
        builds = [b for b, manifest in self._known.manifests.items() if key in manifest.signatures]
        try:
            if builds and spec.domain is None:
                self._known.check_signal(spec, builds, signal, digest)
        except PayloadError as error:
            raise SignalRejected(str(error)) from None
