"""Workflow and activity types, and the defaults that they supply."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from pydantic.alias_generators import to_snake

from perdure.shared.runtime import Runtime
from perdure.swf.catalog import Catalog
from perdure.swf.conversions import omit_none
from perdure.swf.domains import DomainRegistry, get_registration_status
from perdure.swf.faults import Fault, UnknownResourceFault
from perdure.swf.model import Call, Json, Operation
from perdure.swf.paging import paginate_by_name

type Category = Literal["Workflow", "Activity"]

# For each field of a call or a decision, the field of the registered type that is its default.
DEFAULT_FIELDS: dict[Category, dict[str, str]] = {
    "Workflow": {
        "executionStartToCloseTimeout": "defaultExecutionStartToCloseTimeout",
        "taskList": "defaultTaskList",
        "taskStartToCloseTimeout": "defaultTaskStartToCloseTimeout",
        "childPolicy": "defaultChildPolicy",
        "taskPriority": "defaultTaskPriority",
        "lambdaRole": "defaultLambdaRole",
    },
    "Activity": {
        "taskList": "defaultTaskList",
        "scheduleToStartTimeout": "defaultTaskScheduleToStartTimeout",
        "scheduleToCloseTimeout": "defaultTaskScheduleToCloseTimeout",
        "startToCloseTimeout": "defaultTaskStartToCloseTimeout",
        "heartbeatTimeout": "defaultTaskHeartbeatTimeout",
        "taskPriority": "defaultTaskPriority",
    },
}
OPTIONAL_FIELDS = {"taskPriority", "lambdaRole"}


class InvalidType(NamedTuple):
    """A type is unknown, deprecated or lacks a default."""

    cause: str  # for the failure event of a decision
    fault: Fault  # for an API call


class TypeRegistry:
    def __init__(
        self, category: Category, catalog: Catalog, domains: DomainRegistry, runtime: Runtime
    ) -> None:
        self._category = category
        self._type_field = f"{category.lower()}Type"
        self._catalog = catalog
        self._domains = domains
        self._runtime = runtime
        self.operations: dict[str, Operation] = {
            f"Register{category}Type": self._register_type,
            f"Describe{category}Type": self._describe_type,
            f"List{category}Types": self._list_types,
            f"Deprecate{category}Type": partial(self._update_type, self._deprecate_record),
            f"Undeprecate{category}Type": partial(self._update_type, self._undeprecate_record),
            f"Delete{category}Type": partial(self._update_type, self._delete_record),
        }

    async def apply_defaults(
        self, domain: str, type_: Json, overrides: Json
    ) -> tuple[Json, InvalidType | None]:
        """Returns `overrides` with the type's defaults added, or unchanged with the error."""
        record, prefix = await self._get_record(domain, type_), self._category.upper()
        if record is None:
            fault = self._build_unknown_type_fault(type_)
            return overrides, InvalidType(f"{prefix}_TYPE_DOES_NOT_EXIST", fault)
        if "deprecationDate" in record:
            fault = Fault("TypeDeprecatedFault", self._format_label(type_))
            return overrides, InvalidType(f"{prefix}_TYPE_DEPRECATED", fault)
        fields = dict(overrides)
        for name, default_name in DEFAULT_FIELDS[self._category].items():
            if default_name in record:
                fields.setdefault(name, record[default_name])
            elif name not in fields and name not in OPTIONAL_FIELDS:
                cause = f"DEFAULT_{to_snake(name).upper()}_UNDEFINED"
                return overrides, InvalidType(cause, Fault("DefaultUndefinedFault", name))
        return fields, None

    async def _get_record(self, domain: str, type_: Json, *, use_cache: bool = True) -> Json | None:
        domain_record = await self._domains.get(domain, use_cache=use_cache)
        key, name = self._build_key(domain), _build_record_name(type_)
        record = await self._catalog.get(key, name, use_cache=use_cache)
        return record and _inherit_deprecation(domain_record, record)

    async def _register_type(self, call: Call) -> Json:
        def create_record(existing: Json | None) -> Json:
            if existing:
                raise Fault("TypeAlreadyExistsFault", self._format_label(call))
            return {**call, "creationDate": self._runtime.now_ms() / 1000}

        domain = call["domain"]
        if "deprecationDate" in await self._domains.get(domain, use_cache=False):
            raise UnknownResourceFault(f"domain: {domain} (it is deprecated)")
        await self._catalog.update(self._build_key(domain), _build_record_name(call), create_record)
        return {}

    async def _describe_type(self, call: Call) -> Json:
        record = await self._get_record(call["domain"], call[self._type_field], use_cache=False)
        if record is None:
            raise self._build_unknown_type_fault(call[self._type_field])
        defaults = {name: value for name, value in record.items() if name.startswith("default")}
        return {"typeInfo": self._format_type_info(record), "configuration": defaults}

    async def _list_types(self, call: Call) -> Json:
        domain_record = await self._domains.get(call["domain"], use_cache=False)
        records = await self._catalog.list_records(self._build_key(call["domain"]))
        infos = {
            (record["name"], record["version"]): self._format_type_info(record)
            for record in (_inherit_deprecation(domain_record, stored) for stored in records)
            if get_registration_status(record) == call["registrationStatus"]
            and call.get("name") in (None, record["name"])
        }
        return paginate_by_name(call, "typeInfos", infos)

    def _deprecate_record(self, record: Json, is_deprecated: bool) -> Json:
        if is_deprecated:
            raise Fault("TypeDeprecatedFault", self._format_label(record))
        return {**record, "deprecationDate": self._runtime.now_ms() / 1000}

    def _undeprecate_record(self, record: Json, _is_deprecated: bool) -> Json:
        if record.pop("deprecationDate", None) is None:
            raise Fault("TypeAlreadyExistsFault", self._format_label(record))
        return record

    def _delete_record(self, record: Json, is_deprecated: bool) -> None:
        if not is_deprecated:
            message = f"{self._format_label(record)} must be deprecated before it is deleted"
            raise Fault("TypeNotDeprecatedFault", message)

    async def _update_type(self, edit: Callable[[Json, bool], Json | None], call: Call) -> Json:
        """`edit` gets the stored record, and whether the type or its domain is deprecated."""
        domain_record = await self._domains.get(call["domain"], use_cache=False)
        key, type_ = self._build_key(call["domain"]), call[self._type_field]

        def edit_existing(record: Json | None) -> Json | None:
            if record is None:
                raise self._build_unknown_type_fault(type_)
            return edit(record, "deprecationDate" in _inherit_deprecation(domain_record, record))

        await self._catalog.update(key, _build_record_name(type_), edit_existing)
        return {}

    def _format_type_info(self, record: Json) -> Json:
        copied_fields = ("description", "creationDate", "deprecationDate")
        return {
            self._type_field: {"name": record["name"], "version": record["version"]},
            "status": get_registration_status(record),
            **{name: record[name] for name in copied_fields if name in record},
        }

    def _build_key(self, domain: str) -> str:
        return f"swf-{self._category.lower()}-types:{domain}"

    def _format_label(self, type_: Json) -> str:
        return f"{self._category}Type=[name={type_['name']}, version={type_['version']}]"

    def _build_unknown_type_fault(self, type_: Json) -> Fault:
        return UnknownResourceFault(f"type: {self._format_label(type_)}")


def _build_record_name(type_: Json) -> str:
    return f"{type_['name']}/{type_['version']}"


def _inherit_deprecation(domain_record: Json, record: Json) -> Json:
    """A type is deprecated for as long as its domain is."""
    return omit_none({"deprecationDate": domain_record.get("deprecationDate")}) | record
