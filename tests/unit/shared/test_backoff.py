import pytest

from perdure.shared.backoff import compute_backoff, retry_with_backoff

SHORT_DELAYS = {"initial_delay_s": 0.001, "max_delay_s": 0.002}


def test_the_delay_grows_by_the_factor_up_to_the_maximum():
    assert [compute_backoff(index, 1, 10, factor=3) for index in range(4)] == [1, 3, 9, 10]
    assert compute_backoff(10**6, 1, 10) == 10


async def test_only_the_listed_errors_are_retried():
    errors, retried = [KeyError(1), KeyError(2), ValueError(3)], []

    async def raise_next_error():
        raise errors.pop(0)

    with pytest.raises(ValueError):
        await retry_with_backoff(
            raise_next_error, KeyError, on_retry=retried.append, **SHORT_DELAYS
        )
    assert [error.args for error in retried] == [(1,), (2,)]


async def test_the_error_is_raised_after_the_timeout():
    call_count = 0

    async def raise_error():
        nonlocal call_count
        call_count += 1
        raise KeyError

    with pytest.raises(KeyError):
        await retry_with_backoff(raise_error, KeyError, timeout_s=0.2, **SHORT_DELAYS)
    assert call_count > 1
