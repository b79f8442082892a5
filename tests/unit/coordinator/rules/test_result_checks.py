from perdure.shared.protocol.builds import Manifest, SignatureKey, SignatureManifest
from perdure.shared.protocol.messages import AttemptResult
from perdure.shared.protocol.requests import CheckResult, ErrorCode, ReportActivity
from tests.unit.coordinator.rules.builder import start_run


def dispatch_activity(member_builds):
    builder = start_run()
    task_token = builder.dispatch_activity(builder.schedule_activity())
    builder.context.list_member_builds = lambda _: member_builds
    signatures = {
        SignatureKey("activity", "send"): SignatureManifest("", result_schema="announced")
    }
    builder.context.builds.manifests["new"] = Manifest(signatures)
    return builder, task_token


def test_the_schema_is_that_of_the_build_until_the_attempt_is_deferred():
    builder, task_token = dispatch_activity({"worker": "new"})
    request = CheckResult("check", "w", task_token)
    assert builder.apply(request).reply.result_schema == "announced"
    builder.apply(AttemptResult(task_token, "deferred", 0, result_schema="reported"))
    assert builder.apply(request).reply.result_schema == "reported"
    builder.apply(ReportActivity("report", "w", task_token, "completed", "7"))
    assert builder.apply(request).reply.error_code is ErrorCode.STALE_TASK_TOKEN


def test_a_payload_is_forwarded_only_to_a_worker_that_has_a_build():
    member_builds = {"worker": ""}
    builder, task_token = dispatch_activity(member_builds)
    assert builder.apply(CheckResult("schema", "w", task_token)).reply.result_schema is None
    request = CheckResult("check", "w", task_token, "7")
    assert builder.apply(request).messages == []
    member_builds["upgraded worker"] = "new"
    effects = builder.apply(request)
    [forwarded] = effects.messages
    assert (forwarded.activity.name, forwarded.reply_to, effects.events) == ("send", "client", [])
