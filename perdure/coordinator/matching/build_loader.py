"""Registers members' builds, and reads from the catalog what a batch's rules will need."""

from dataclasses import dataclass

from perdure.coordinator.cluster.member_registry import MemberRegistry
from perdure.coordinator.inbox import InboxEntry
from perdure.coordinator.internal_messages import Input
from perdure.coordinator.state.cache import MutableStateCache
from perdure.shared.builds import catalog, gap_analysis
from perdure.shared.protocol import messages, requests
from perdure.shared.protocol.builds import Gap
from perdure.shared.protocol.state import PendingTask
from perdure.shared.protocol.value_types import Route
from perdure.shared.store import Store

_GAP_REPORT_TYPES = (
    messages.DecisionTaskResult,
    messages.DecisionTaskFailure,
    messages.AttemptResult,
)
_INSPECTED_TYPES = {messages.MemberHeartbeat, messages.OutboxBatch, requests.Signal, requests.Start}


@dataclass(slots=True)
class BuildLoader:
    store: Store
    registry: MemberRegistry
    cache: MutableStateCache

    def select_inputs(self, batch: list[InboxEntry]) -> list[Input]:
        """Returns the inputs that need a read. There are none unless a deploy is in progress."""
        return [
            message
            for _, message in batch
            if getattr(message, "gaps", None)
            or (type(message) in _INSPECTED_TYPES and self._names_unknown_code(message))
        ]

    async def load(self, inputs: list[Input]) -> None:
        known = self.cache.context.builds
        entries, live_keys = (
            known.entries,
            {member.build for member in self.registry.members.values()},
        )
        for message in inputs:
            if type(message) is messages.MemberHeartbeat:
                live_keys.add(message.build)
                if message.announcement is not None:
                    await catalog.register_build(self.store, message.announcement, message.role)
        await catalog.load_builds(self.store, known, live_keys)
        if known.entries is not entries:
            self.registry.version += 1  # the newest build may have changed
        subjects = {
            subject
            for message in inputs
            for route, build, gap in self._list_gaps(message)
            for subject in gap_analysis.list_client_subjects(known, route, build, gap)
        }
        await catalog.load_client_signatures(self.store, known, sorted(subjects))

    def _names_unknown_code(self, message: Input) -> bool:
        known = self.cache.context.builds
        if type(message) is requests.Start:
            signal, digest = message.signal, message.signal_signature_digest
            return signal is not None and (signal.name, digest) not in known.signals
        if type(message) is requests.Signal:
            entry = self.cache.entries.get(message.workflow_id)
            is_checked = entry is not None and entry.state.semantics.supports_extensions
            return is_checked and (message.name, message.signature_digest) not in known.signals
        if type(message) is messages.OutboxBatch:
            return any(map(self._names_unknown_code, message.requests))
        if type(message) is not messages.MemberHeartbeat or not message.build:
            return False
        is_new_role = message.announcement and (message.build, message.role) not in known.roles
        return bool(is_new_role) or message.build not in known.manifests

    def _list_gaps(self, message: Input) -> list[tuple[Route, str, Gap]]:
        if type(message) is messages.QueryTaskReturned:
            route = message.task.workflow.get_route()
        elif isinstance(message, _GAP_REPORT_TYPES):
            entry = self.cache.entries.get(message.task_token.workflow_id)
            task = entry and entry.state.items.get(message.task_token.task_key)
            if entry is None or not isinstance(task, PendingTask):
                return []
            route = entry.state.get_route(task)
        else:
            return []
        return [(route, message.build, gap) for gap in message.gaps]
