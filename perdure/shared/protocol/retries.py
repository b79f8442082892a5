"""The retry policy's rule, which the coordinator applies and a worker uses to log a failure."""

from perdure.shared.protocol.value_types import ActivitySpec, FailureInfo


def can_retry(spec: ActivitySpec, failure: FailureInfo, earlier_failure_count: int) -> bool:
    return (
        _is_retryable(failure, spec.retry.never)
        and spec.idempotent
        and (spec.retry.attempts is None or earlier_failure_count + 1 < spec.retry.attempts)
    )


def _is_retryable(failure: FailureInfo, never: tuple[str, ...]) -> bool:
    """An exception group is retryable if one of its members is."""
    return (
        failure.retryable
        and not any(name in never for name in failure.lineage)
        and (not failure.members or any(_is_retryable(member, never) for member in failure.members))
    )
