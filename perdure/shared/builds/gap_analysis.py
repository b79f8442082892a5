"""Decides what a build's gaps mean for a task, by comparing it with the other builds.

A payload does not say whether a field that a build lacks was added later or removed earlier. The
order in which builds were announced does, among those that have run in the same role.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from perdure.shared.builds.known_builds import KnownBuilds
from perdure.shared.protocol.builds import (
    INCOMPATIBLE_RANK,
    RANKS,
    ClassFields,
    Compatibility,
    CompatibilityResult,
    Gap,
    GapPolicy,
    Manifest,
    Ranking,
    SignatureKey,
    SignatureManifest,
    get_build_id,
)
from perdure.shared.protocol.value_types import Route

# Which code knows the part that the reporting build does not.
type Origin = Literal["newer", "older", "none"]

DETAILS_LABEL = "the heartbeat's details"  # also the subject of a gap in them

_SEVERITIES = {build_result: index for index, build_result in enumerate(Compatibility)}
_GAP_POLICIES = {
    Compatibility.HARMLESS: GapPolicy.DROP,
    Compatibility.INVALID: GapPolicy.STRICT,
    Compatibility.LOSSY: GapPolicy.DROP,
    Compatibility.DEGRADED: GapPolicy.STRICT,
    Compatibility.FAILED: GapPolicy.DROP,
    Compatibility.INCOMPATIBLE: GapPolicy.REPORT,
}


def analyze_report(
    known: KnownBuilds,
    route: Route,
    build: str,
    gaps: Iterable[Gap],
    previous: tuple[CompatibilityResult, ...],
    has_failed: bool = False,
) -> CompatibilityResult:
    """Returns the most severe result. `previous` are the task's results for other builds."""
    result = CompatibilityResult(
        build, Compatibility.FAILED if has_failed else Compatibility.HARMLESS
    )
    awaited = {v.gap for v in previous if v.compatibility is Compatibility.INCOMPATIBLE}
    for gap in gaps:
        cause = replace(gap, value_digest="", is_forbidden=False)
        compatibility = _analyze_gap(known, route, build, gap, has_failed)
        if compatibility is Compatibility.LOSSY and cause in awaited:
            # The field was rolled back, so a later build that lacks it has not removed it.
            compatibility = Compatibility.INCOMPATIBLE
        is_worse = _SEVERITIES[compatibility] > _SEVERITIES[result.compatibility]
        if is_worse or (result.gap is None and not has_failed):
            result = CompatibilityResult(build, compatibility, cause)
    return result


def list_client_subjects(
    known: KnownBuilds, route: Route, build: str, gap: Gap
) -> set[tuple[str, str]]:
    """Returns the kinds and names of the client signatures that `analyze_report` would consult."""
    if gap.kind not in ("field", "parameter"):
        return set()
    return {key[:2] for key in _resolve_subject(known, route, build, gap)}


def _analyze_gap(
    known: KnownBuilds, route: Route, build: str, gap: Gap, has_failed: bool
) -> Compatibility:
    if gap.kind == "patch":
        # `class_name` is the build that recorded the marker. A later one may delete the call, if
        # the run's variables are the same without it; `name` is one that differs.
        is_newer = known.ages.get(gap.class_name, (-1, 0)) > known.ages.get(build, (-1, 0))
        is_changed = gap.name and not has_failed
        return Compatibility.INCOMPATIBLE if is_newer or is_changed else Compatibility.HARMLESS
    keys = _resolve_subject(known, route, build, gap)
    role = "worker" if route.kind == "activity" else "decider"
    origin, default_digest = _find_origin(known, build, role, keys, gap)
    if gap.kind == "field":
        if origin == "none":
            return Compatibility.INVALID if gap.is_forbidden else Compatibility.HARMLESS
        if gap.value_digest == default_digest != "":
            return Compatibility.HARMLESS
        return Compatibility.INCOMPATIBLE if origin == "newer" else Compatibility.LOSSY
    if origin == "none":
        return Compatibility.INVALID
    if has_failed:
        return Compatibility.INCOMPATIBLE if origin == "newer" else Compatibility.FAILED
    kinds = {key.kind for key in keys}
    if kinds <= {"query", "update"}:  # the caller is waiting, and can be told
        return Compatibility.DEGRADED
    is_acknowledged_signal = "signal" in kinds and gap.kind != "arguments"
    return (
        Compatibility.INCOMPATIBLE
        if origin == "newer" or is_acknowledged_signal
        else Compatibility.DEGRADED
    )


def _resolve_subject(known: KnownBuilds, route: Route, build: str, gap: Gap) -> list[SignatureKey]:
    """Returns the signatures that the gap's subject, which is only a name, may refer to."""
    if route.kind == "activity":
        return [SignatureKey("activity", route.name, route.version)]
    if gap.kind in ("signal", "query", "update"):
        return [SignatureKey(gap.kind, gap.subject, route.version, route.name)]
    manifest = known.manifests.get(build) or Manifest()
    keys = [
        k for k in manifest.signatures if k.name == gap.subject and k.workflow in ("", route.name)
    ]
    return keys or [SignatureKey("activity", gap.subject), SignatureKey("workflow", gap.subject)]


def _find_origin(
    known: KnownBuilds, build: str, role: str, keys: list[SignatureKey], gap: Gap
) -> tuple[Origin, str]:
    """For a field, also returns the digest of its default, if all code that has it agrees."""
    own = known.manifests.get(build) or Manifest()
    own_age = known.ages.get(build, (len(known.entries), 0))
    is_newer_values, defaults, has_older_build = set(), set(), False
    for key in keys:
        own_signature = own.signatures.get(key) or SignatureManifest("")
        for other_build, is_newer, signature, classes in _iter_variants(known, key, own, own_age):
            if gap.kind == "field":
                digests = _find_field(gap, signature.classes, classes, own_signature.classes)
                defaults.update(digests)
                # No signature has the type of details, so any worker may have written the field.
                may_be_writer = gap.subject == DETAILS_LABEL and (other_build, role) in known.roles
                is_known = bool(digests) or may_be_writer
            elif gap.kind == "parameter":
                is_known = not {gap.name, "*"}.isdisjoint(signature.parameters)
            else:
                is_known = signature.digest != own_signature.digest and other_build != ""
            if is_known:
                is_newer_values.add(is_newer)
                has_older_build |= not is_newer and (other_build, role) in known.roles
    if not is_newer_values:
        return "none", ""
    # A client's or another role's signature is newer, until a build in `role` has had the part.
    origin: Origin = "older" if has_older_build and True not in is_newer_values else "newer"
    return origin, defaults.pop() if len(defaults) == 1 else ""


def _iter_variants(
    known: KnownBuilds, key: SignatureKey, own: Manifest, own_age: tuple[int, int]
) -> Iterator[tuple[str, bool, SignatureManifest, ClassFields]]:
    """Yields each other definition after its build (empty for a client) and if it is newer."""
    digests = set()
    for build, manifest in known.manifests.items():
        if signature := manifest.signatures.get(key):
            digests.add(signature.digest)
            if manifest is not own:
                yield build, known.ages[build] > own_age, signature, manifest.classes
    for client in known.client_signatures.get(key[:2], ()):
        if client.manifest.digest not in digests:
            yield "", client.build_count > own_age[0], client.manifest, {}


def _find_field(
    gap: Gap, hinted_classes: ClassFields, module_classes: ClassFields, own_classes: ClassFields
) -> list[str]:
    """Returns the default's digest from the gap's class or, if it was renamed, from new classes."""
    if (fields := hinted_classes.get(gap.class_name)) is not None:
        candidates = [fields]
    else:
        candidates = [fields for name, fields in hinted_classes.items() if name not in own_classes]
        candidates.append(module_classes.get(gap.class_name, {}))
    return [fields[gap.name] for fields in candidates if gap.name in fields]


# The compatibility results of one task


def add_result(
    build_results: tuple[CompatibilityResult, ...], new: CompatibilityResult
) -> tuple[CompatibilityResult, ...]:
    return (
        *(build_result for build_result in build_results if build_result.build != new.build),
        new,
    )


def get_gap_policy(build_results: Iterable[CompatibilityResult], build: str) -> GapPolicy:
    """A build that already has a compatibility result is not asked for its gaps again."""
    for build_result in build_results:
        if build_result.build == build:
            return _GAP_POLICIES[build_result.compatibility]
    return GapPolicy.REPORT


def is_about_details(build_result: CompatibilityResult) -> bool:
    """A worker finds these gaps after those of the arguments, and each attempt can have others."""
    return build_result.gap is not None and build_result.gap.subject == DETAILS_LABEL


def is_incompatible(build_results: tuple[CompatibilityResult, ...], build: str) -> bool:
    return any(
        v.build == build and v.compatibility is Compatibility.INCOMPATIBLE for v in build_results
    )


def build_ranking(build_results: tuple[CompatibilityResult, ...]) -> Ranking | None:
    ranks = {v.build: rank for v in build_results if (rank := RANKS[v.compatibility])}
    causes = [
        v.gap.kind for v in build_results if v.gap and v.compatibility is Compatibility.INCOMPATIBLE
    ]
    if causes:
        ranks[""] = INCOMPATIBLE_RANK  # a member of release 0.1.0 cannot report its gaps
    return Ranking(tuple(sorted(ranks.items())), min(causes, default="")) if ranks else None


def select_builds(ranking: Ranking | None, live_builds: Iterable[str]) -> list[str]:
    """Returns those of `live_builds` that may take the task and have the lowest rank."""
    ranks = dict(ranking.ranks) if ranking else {}
    live_ranks = {build: ranks.get(build, 0) for build in live_builds}
    lowest = min(live_ranks.values(), default=0)
    return [build for build, rank in live_ranks.items() if rank == lowest < INCOMPATIBLE_RANK]


def format_result(build_result: CompatibilityResult) -> str:
    build, gap = f"build {get_build_id(build_result.build)}", build_result.gap
    if gap is None:
        return f"{build} fails on it"
    match gap.kind:
        case "field":
            return f"{build} does not know the field {gap.class_name}.{gap.name} in {gap.subject}"
        case "parameter":
            name = f"number {int(gap.name) + 1}" if gap.name.isdecimal() else gap.name
            return f"{build} does not know parameter {name} of {gap.subject}"
        case "arguments":
            return f"{build} does not accept the arguments of {gap.subject}"
        case "patch" if gap.name:
            return f"{build} does not know the patch {gap.subject!r}, which changed {gap.name}"
    return f"{build} does not know the {gap.kind} {gap.subject!r}"
