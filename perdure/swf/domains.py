"""Domains and their resource tags."""

import re
from collections.abc import Callable
from functools import partial

from perdure.shared.runtime import Runtime
from perdure.swf.catalog import Catalog
from perdure.swf.conversions import UNLIMITED, omit_none
from perdure.swf.faults import Fault, UnknownResourceFault, ValidationFault
from perdure.swf.model import Call, Json, Operation
from perdure.swf.paging import paginate_by_name

DOMAINS_KEY = "swf-domains"
RETENTION_FIELD = "workflowExecutionRetentionPeriodInDays"
MAX_TAGS = 50
ACCOUNT_ID = "123456789012"  # the placeholder in AWS's documentation
# Perdure has no regions or accounts, so an ARN may name any.
_ARN = re.compile(r"arn:[^:]+:swf:[^:]*:[^:]*:/?domain/(.+)", re.DOTALL)


def get_registration_status(record: Json) -> str:
    return "DEPRECATED" if "deprecationDate" in record else "REGISTERED"


def get_retention_days(domain: Json) -> int:
    return 0 if domain[RETENTION_FIELD] == UNLIMITED else int(domain[RETENTION_FIELD])


class DomainRegistry:
    def __init__(self, catalog: Catalog, runtime: Runtime) -> None:
        self._catalog = catalog
        self._runtime = runtime
        self.operations: dict[str, Operation] = {
            "RegisterDomain": self._register_domain,
            "DescribeDomain": self._describe_domain,
            "ListDomains": self._list_domains,
            "DeprecateDomain": partial(self._set_deprecated, True),
            "UndeprecateDomain": partial(self._set_deprecated, False),
            "TagResource": self._update_tags,
            "UntagResource": self._update_tags,
            "ListTagsForResource": self._list_tags,
        }

    async def list_records(self) -> list[Json]:
        return await self._catalog.list_records(DOMAINS_KEY)

    async def get(self, name: str, *, use_cache: bool = True) -> Json:
        domain = await self._catalog.get(DOMAINS_KEY, name, use_cache=use_cache)
        return _require_domain(name, domain)

    async def _register_domain(self, call: Call) -> Json:
        def create_record(existing: Json | None) -> Json:
            if existing:
                raise Fault("DomainAlreadyExistsFault", call["name"])
            return _apply_tags(call, {**call, "tags": {}})

        await self._catalog.update(DOMAINS_KEY, call["name"], create_record)
        return {}

    async def _describe_domain(self, call: Call) -> Json:
        domain = await self.get(call["name"], use_cache=False)
        configuration = {RETENTION_FIELD: domain[RETENTION_FIELD]}
        return {"domainInfo": _format_domain_info(call, domain), "configuration": configuration}

    async def _list_domains(self, call: Call) -> Json:
        infos = {
            (domain["name"], ""): _format_domain_info(call, domain)
            for domain in await self.list_records()
            if get_registration_status(domain) == call["registrationStatus"]
        }
        return paginate_by_name(call, "domainInfos", infos)

    async def _set_deprecated(self, is_deprecated: bool, call: Call) -> Json:
        def edit_record(domain: Json) -> Json:
            if ("deprecationDate" in domain) == is_deprecated:
                code = "DomainDeprecatedFault" if is_deprecated else "DomainAlreadyExistsFault"
                raise Fault(code, call["name"])
            timestamp = self._runtime.now_ms() / 1000 if is_deprecated else None
            return omit_none(domain | {"deprecationDate": timestamp})

        return await self._update(call["name"], edit_record)

    async def _update_tags(self, call: Call) -> Json:
        return await self._update(_parse_domain_arn(call), partial(_apply_tags, call))

    async def _list_tags(self, call: Call) -> Json:
        tags = (await self.get(_parse_domain_arn(call), use_cache=False))["tags"]
        return {"tags": [omit_none({"key": key, "value": value}) for key, value in tags.items()]}

    async def _update(self, name: str, edit: Callable[[Json], Json]) -> Json:
        await self._catalog.update(DOMAINS_KEY, name, lambda old: edit(_require_domain(name, old)))
        return {}


def _require_domain(name: str, domain: Json | None) -> Json:
    if domain is None:
        raise UnknownResourceFault(f"domain: {name}")
    return domain


def _format_domain_info(call: Call, domain: Json) -> Json:
    return {
        "name": domain["name"],
        "status": get_registration_status(domain),
        **omit_none({"description": domain.get("description")}),
        "arn": f"arn:aws:swf:{call.region}:{ACCOUNT_ID}:/domain/{domain['name']}",
    }


def _parse_domain_arn(call: Call) -> str:
    if not (match := _ARN.fullmatch(arn := call["resourceArn"])):
        raise ValidationFault(f"resourceArn must be an ARN from DescribeDomain, but is {arn!r}")
    return match[1]


def _apply_tags(call: Call, domain: Json) -> Json:
    """Returns the domain with the call's `tags` added and its `tagKeys` removed."""
    tags = domain["tags"] | {tag["key"]: tag.get("value") for tag in call.get("tags", ())}
    for key in call.get("tagKeys", ()):
        tags.pop(key, None)
    if len(tags) > MAX_TAGS:
        raise Fault("TooManyTagsFault", f"A domain can have {MAX_TAGS} tags, not {len(tags)}")
    return {**domain, "tags": tags}
