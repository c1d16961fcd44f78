from datetime import UTC, datetime, timedelta

import pytest

import perdure
from perdure.testing import Simulator
from tests.engine.charts import job


def throttled(retry_after, times=1, **invoke):
    """A simulator that starts in 2030, and the times of the calls since then."""
    calls = []

    def work(deps):
        calls.append(deps[0].now - start if deps else 0)
        if len(calls) <= times:
            raise perdure.Failure("slow down", retry_after=retry_after)

    held, start = [], datetime(2030, 1, 1, tzinfo=UTC).timestamp() * 1000
    held.append(Simulator(job(work, **invoke), now="2030-01-01", deps=held))
    return held[0], calls


@pytest.mark.parametrize(
    "given",
    [
        *("90s", 90_000, timedelta(seconds=90), "PT1M30S", "90", " 90.0 "),
        *(1_893_456_090_000, "1893456090"),
        *(datetime(2030, 1, 1, 0, 1, 30, tzinfo=UTC), "2030-01-01T00:01:30Z", "Tue, 01 Jan 2030 00:01:30 GMT"),
    ],
)
def test_it_is_a_duration_a_time_or_a_header(given):
    simulator, calls = throttled(given, retry=False)
    assert simulator.advance("1h").status == "done"
    assert calls == [0, 90_000]


@pytest.mark.parametrize("given", [0, -5, timedelta(seconds=-1), "2020-01-01T00:00:00Z"])
def test_one_that_is_past_is_no_wait(given):
    simulator, calls = throttled(given, retry=False)
    assert (simulator.advance(0).status, calls) == ("done", [0, 0])


@pytest.mark.parametrize("given", ["soon", datetime(2030, 1, 1), "never GMT", float("nan"), [1]])
def test_one_that_cannot_be_read_is_logged_and_the_policy_decides(given, caplog):
    simulator, calls = throttled(given, retry={"base_delay": "5s", "jitter": 0})
    assert (simulator.advance("1h").status, calls) == ("done", [0, 5000])
    assert "retry_after is neither a duration nor a time" in caplog.text


def test_after_a_hundred_it_counts_as_a_failure_and_is_still_waited_for():
    simulator, calls = throttled("1m", times=1000, retry={"max_retries": 2, "base_delay": 1})
    assert simulator.advance("1 day").output["message"] == "slow down"
    assert calls == [60_000 * number for number in range(103)]
