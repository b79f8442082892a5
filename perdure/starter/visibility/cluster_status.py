"""The live members and the task backlog, merged from the status responses of all coordinators."""

from collections import defaultdict

from perdure.shared.builds.gap_analysis import build_ranking, format_result, select_builds
from perdure.shared.protocol.builds import CompatibilityResult, get_build_id
from perdure.shared.protocol.messages import Backlog, StatusResponse
from perdure.shared.protocol.value_types import Route
from perdure.starter.records import QueueInfo, WorkerInfo, to_optional_datetime


class ClusterStatus:
    def __init__(self, responses: list[StatusResponse]) -> None:
        self.responses = responses
        self._members = {
            address: member
            for response in responses
            for address, member in response.members.items()
            if member.state != "gone"
        }
        self._builds_by_route: dict[Route, list[str]] = {}  # one entry per member

    def get_member_name(self, address: str) -> str | None:
        member = self._members.get(address)
        return member.name if member else None

    def count_members(self, route: Route) -> int:
        """Returns how many members accept tasks on `route`."""
        return len(self._list_member_builds(route))

    def list_able_builds(
        self, route: Route, build_results: tuple[CompatibilityResult, ...]
    ) -> list[str]:
        """Returns the live builds that serve `route` and are not incompatible with a task."""
        builds, ranking = (
            dict.fromkeys(self._list_member_builds(route)),
            build_ranking(build_results),
        )
        return [build for build in builds if select_builds(ranking, [build])]

    def explain_incompatibility(
        self, route: Route, build_results: tuple[CompatibilityResult, ...]
    ) -> str | None:
        """Returns why a task waits although members serve its route."""
        live_builds = self._list_member_builds(route)
        if not live_builds or self.list_able_builds(route, build_results):
            return None
        shown = [
            build_result for build_result in build_results if build_result.build in live_builds
        ] or build_results
        return "; ".join(map(format_result, shown))

    def _list_member_builds(self, route: Route) -> list[str]:
        if route not in self._builds_by_route:
            self._builds_by_route[route] = [
                member.build
                for member in self._members.values()
                if member.state == "serving"
                and any(registration.route.can_serve(route) for registration in member.routes)
            ]
        return self._builds_by_route[route]

    def list_workers(self) -> list[WorkerInfo]:
        workers = [
            WorkerInfo(
                name=member.name,
                role=member.role,
                address=address,
                state=member.state,
                slots=member.slots,
                running=sum(response.running.get(address, 0) for response in self.responses),
                serving=[registration.route for registration in member.routes],
                build_id=get_build_id(member.build),
            )
            for address, member in self._members.items()
        ]
        return sorted(workers, key=lambda worker: (worker.role, worker.name, worker.address))

    def list_queues(self) -> list[QueueInfo]:
        backlogs_by_route: defaultdict[Route, list[Backlog]] = defaultdict(list)
        for response in self.responses:
            for backlog in response.backlog:
                if backlog.waiting or backlog.running:
                    backlogs_by_route[backlog.route].append(backlog)
        queues = [self._merge_backlogs(*entry) for entry in backlogs_by_route.items()]
        return sorted(queues, key=lambda info: (info.queue, info.kind, info.name, info.version))

    def _merge_backlogs(self, route: Route, backlogs: list[Backlog]) -> QueueInfo:
        oldest_ms = min(filter(None, (backlog.oldest_ms for backlog in backlogs)), default=0)
        return QueueInfo(
            kind=route.kind,
            queue=route.queue,
            name=route.name,
            version=route.version,
            domain=route.domain,
            waiting=sum(backlog.waiting for backlog in backlogs),
            running=sum(backlog.running for backlog in backlogs),
            oldest=to_optional_datetime(oldest_ms),
            workers=self.count_members(route),
        )
