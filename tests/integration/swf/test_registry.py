import pytest

from tests.integration.swf.support import DECISION_LIST, WORKFLOW_TYPE, Domain, catch_fault

RETENTION_FIELD = "workflowExecutionRetentionPeriodInDays"


def read_all_pages(client, operation, field, **parameters):
    pages = client.get_paginator(operation).paginate(**parameters, maximumPageSize=2)
    return [item for page in pages for item in page[field]]


def test_a_domain_is_registered_deprecated_and_restored(client):
    def list_names(status):
        infos = read_all_pages(client, "list_domains", "domainInfos", registrationStatus=status)
        return [info["name"] for info in infos]

    client.register_domain(name="shop", description="Orders", **{RETENTION_FIELD: "7"})
    description = client.describe_domain(name="shop")
    assert description["configuration"] == {RETENTION_FIELD: "7"}
    assert description["domainInfo"]["description"] == "Orders"
    assert catch_fault(client.register_domain, name="shop", **{RETENTION_FIELD: "1"}) == (
        "DomainAlreadyExistsFault",
        "shop",
    )
    assert catch_fault(client.undeprecate_domain, name="shop")[0] == "DomainAlreadyExistsFault"

    client.deprecate_domain(name="shop")
    assert catch_fault(client.deprecate_domain, name="shop")[0] == "DomainDeprecatedFault"
    assert "shop" in list_names("DEPRECATED")
    assert "shop" not in list_names("REGISTERED")
    client.undeprecate_domain(name="shop")
    assert "shop" in list_names("REGISTERED")


def test_a_deprecated_domain_lets_open_runs_finish_and_starts_no_more(swf):
    execution = swf.start()
    swf.client.deprecate_domain(name=swf.name)
    assert catch_fault(swf.start, "other")[0] == "TypeDeprecatedFault"
    fault = catch_fault(swf.register_activity_type, name="new", version="1")
    assert fault[0] == "UnknownResourceFault"
    assert (
        swf.describe_workflow_type(workflowType=WORKFLOW_TYPE)["typeInfo"]["status"] == "DEPRECATED"
    )
    swf.run_decision_task({"decisionType": "CompleteWorkflowExecution"})
    assert swf.get_execution_info(execution)["closeStatus"] == "COMPLETED"


@pytest.mark.parametrize("category", ["workflow", "activity"])
def test_a_type_is_registered_deprecated_restored_and_deleted(swf, category):
    register, describe, deprecate, undeprecate, delete = (
        getattr(swf, f"{verb}_{category}_type")
        for verb in ("register", "describe", "deprecate", "undeprecate", "delete")
    )
    type_parameter = {f"{category}Type": {"name": "x", "version": "2"}}
    label = f"{category.title()}Type=[name=x, version=2]"
    defaults = {"defaultTaskList": DECISION_LIST, "defaultTaskPriority": "-3"}

    register(name="x", version="2", description="An x", **defaults)
    assert catch_fault(register, name="x", version="2") == ("TypeAlreadyExistsFault", label)
    assert describe(**type_parameter)["configuration"] == defaults
    assert catch_fault(delete, **type_parameter)[0] == "TypeNotDeprecatedFault"
    assert catch_fault(undeprecate, **type_parameter)[0] == "TypeAlreadyExistsFault"

    deprecate(**type_parameter)
    assert catch_fault(deprecate, **type_parameter) == ("TypeDeprecatedFault", label)
    info = describe(**type_parameter)["typeInfo"]
    assert info["status"] == "DEPRECATED"
    assert info["deprecationDate"] >= info["creationDate"]
    undeprecate(**type_parameter)
    assert "deprecationDate" not in describe(**type_parameter)["typeInfo"]

    deprecate(**type_parameter)
    delete(**type_parameter)
    for operation in (describe, deprecate, undeprecate, delete):
        assert catch_fault(operation, **type_parameter) == (
            "UnknownResourceFault",
            f"Unknown type: {label}",
        )


@pytest.mark.parametrize("category", ["workflow", "activity"])
def test_types_are_listed_by_name_in_pages(swf, category):
    def list_names(**parameters):
        parameters = {"domain": swf.name, "registrationStatus": "REGISTERED", **parameters}
        infos = read_all_pages(swf.client, f"list_{category}_types", "typeInfos", **parameters)
        return ["{name}{version}".format(**info[f"{category}Type"]) for info in infos]

    for name, version in ["c1", "a2", "b1", "a1", "d1"]:
        getattr(swf, f"register_{category}_type")(name=name, version=version)
    getattr(swf, f"deprecate_{category}_type")(**{f"{category}Type": {"name": "d", "version": "1"}})
    assert list_names()[:-1] == ["a1", "a2", "b1", "c1"]
    assert list_names(reverseOrder=True) == list_names()[::-1]
    assert list_names(name="a") == ["a1", "a2"]
    assert list_names(registrationStatus="DEPRECATED") == ["d1"]


def test_resource_tags(client):
    tags = [{"key": "team", "value": "billing"}]
    client.register_domain(name="tagged", tags=tags, **{RETENTION_FIELD: "1"})
    arn = client.describe_domain(name="tagged")["domainInfo"]["arn"]
    client.tag_resource(resourceArn=arn, tags=[{"key": "tier", "value": "1"}, {"key": "no_value"}])
    client.untag_resource(resourceArn=arn, tagKeys=["tier", "absent"])
    excess_tags = [{"key": f"k{index}"} for index in range(49)]
    fault = catch_fault(client.tag_resource, resourceArn=arn, tags=excess_tags)
    assert fault[0] == "TooManyTagsFault"
    assert client.list_tags_for_resource(resourceArn=arn)["tags"] == [*tags, {"key": "no_value"}]
    fault = catch_fault(client.list_tags_for_resource, resourceArn=f"{arn}x")
    assert fault[0] == "UnknownResourceFault"


def test_a_start_needs_a_registered_type_with_defaults(swf):
    type_without_defaults = {"name": "no_defaults", "version": "1"}
    assert catch_fault(swf.start, workflowType=type_without_defaults) == (
        "UnknownResourceFault",
        "Unknown type: WorkflowType=[name=no_defaults, version=1]",
    )
    swf.register_workflow_type(**type_without_defaults)
    assert catch_fault(swf.start, workflowType=type_without_defaults)[0] == "DefaultUndefinedFault"
    swf.start()
    swf.deprecate_workflow_type(workflowType=WORKFLOW_TYPE)
    assert catch_fault(swf.start, "other")[0] == "TypeDeprecatedFault"


def test_the_unknown_domain_fault_has_swfs_wording(client):
    expected = ("UnknownResourceFault", "Unknown domain: x")
    assert catch_fault(client.describe_domain, name="x") == expected
    assert (
        catch_fault(client.poll_for_activity_task, domain="x", taskList=DECISION_LIST) == expected
    )
    assert catch_fault(client.terminate_workflow_execution, domain="x", workflowId="w") == expected
    assert catch_fault(client.register_workflow_type, domain="x", **WORKFLOW_TYPE) == expected


def test_domains_share_neither_ids_nor_task_lists(client):
    domain, other_domain = Domain(client), Domain(client)
    first, second = domain.start(), other_domain.start()
    assert other_domain.poll_decision_task()["workflowExecution"] == second
    assert domain.poll_decision_task()["workflowExecution"] == first
    assert catch_fault(other_domain.get_history, first)[0] == "UnknownResourceFault"
