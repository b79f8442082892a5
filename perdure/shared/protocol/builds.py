"""What a build declares about its code, and what it reports when a task exceeds that code.

A build is one version of an app's code. Its key is its id, a slash, and a digest of the code and
its libraries, so two processes with one key compute the same decisions. Release 0.1.0 has key "".
"""

from enum import IntEnum, StrEnum, auto
from typing import Literal, NamedTuple

from msgspec import Struct

from perdure.shared.protocol.value_types import ActivitySpec, Route

type HandlerKind = Literal["signal", "query", "update"]

# By class name and then field name: the digest of the field's constant default, or "" for none.
type ClassFields = dict[str, dict[str, str]]


class SignatureManifest(Struct, omit_defaults=True, gc=False):
    digest: str  # equal for two signatures that accept the same arguments
    parameters: tuple[str, ...] = ()  # the indexes and keywords that it accepts; "*" for any
    classes: ClassFields = {}  # reachable from the hints of its parameters and its result
    schema: str | None = None  # JSON Schema of the array of arguments
    result_schema: str | None = None  # as `Signature.result_schema`


class SignatureKey(NamedTuple):
    kind: Literal["workflow", "activity"] | HandlerKind
    name: str
    version: str = ""  # for a handler, that of its workflow
    workflow: str = ""  # only for a handler


class Manifest(Struct, omit_defaults=True, gc=False):
    signatures: dict[SignatureKey, SignatureManifest] = {}
    classes: ClassFields = {}  # of the app's modules, because a payload without a hint names them
    activities: dict[str, dict[str, ActivitySpec]] = {}  # their options, by name and then version


class Announcement(Struct, array_like=True, gc=False):
    key: str
    code_digest: str  # unlike the key, independent of the id and of the installed libraries
    manifest: bytes  # a compressed `Manifest`


def get_build_id(key: str) -> str:
    return key.rpartition("/")[0]


class Gap(Struct, frozen=True, array_like=True, gc=False):
    """A part of a task that the reporting build does not know."""

    kind: Literal["field", "parameter", "arguments", "signal", "query", "update", "patch"]
    subject: str  # the name of the workflow, activity, handler or patch
    name: str = ""  # a field, a parameter's index or keyword, or a variable that a patch changed
    class_name: str = ""  # of the class that lacks the field; for a patch, its recording build
    value_digest: str = ""  # of the field's value; "" if it is withheld, or there are several
    is_forbidden: bool = False  # the class forbids extra fields, and the value is not yet accepted


class GapPolicy(IntEnum):
    """What a member does with a gap. A coordinator of release 0.1.0 always implies `STRICT`."""

    STRICT = 0  # report nothing: drop an unknown field, or fail if its class forbids it
    REPORT = 1
    DROP = 2  # report nothing, and drop every unknown field


class Compatibility(StrEnum):
    """What a build's gaps mean for a task, from the most to the least preferred for dispatch."""

    HARMLESS = auto()  # no build would use the values that it drops
    INVALID = auto()  # no build can use the input, so this one reports the error
    LOSSY = auto()  # it drops a field that it has removed, and that an older build would use
    DEGRADED = auto()  # it reports an error where another build might not
    FAILED = auto()  # its decision task failed
    INCOMPATIBLE = auto()  # it must not take the task


# A task goes to the live builds of the lowest rank. A build without a result has rank 0.
RANKS = dict(zip(Compatibility, (0, 0, 1, 1, 2, 3), strict=True))
INCOMPATIBLE_RANK = RANKS[Compatibility.INCOMPATIBLE]


class CompatibilityResult(Struct, frozen=True, array_like=True, gc=False):
    build: str
    compatibility: Compatibility
    gap: Gap | None = None  # the cause, without its value


class Ranking(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """The builds that have a rank above 0 for a task."""

    ranks: tuple[tuple[str, int], ...]
    cause: str = ""  # the kind of gap, if a build is incompatible


class RankedRoute(Route, frozen=True, kw_only=True):
    """The key of a separate queue, so that tasks which wait for a build delay no others."""

    ranking: Ranking


def rank_route(route: Route, ranking: Ranking | None) -> Route:
    """Returns `route` with `ranking` in place of its own."""
    fields = route.kind, route.queue, route.name, route.version, route.domain
    return Route(*fields) if ranking is None else RankedRoute(*fields, ranking=ranking)


def get_ranking(route: Route) -> Ranking | None:
    return route.ranking if type(route) is RankedRoute else None
