"""The rules for one attempt: how it can end, what its time limit does, and whether another follows."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

from perdure.chart.data import brief
from perdure.chart.durations import instant, milliseconds
from perdure.chart.retry import Retry, delay_after, overridden
from perdure.core.calling import ContextError, failure_data
from perdure.errors import Failure
from perdure.logs import logger

# succeeded    The function returned, or the message was delivered.
# failed       It raised, and another attempt may do better.
# refused      It raised, and another attempt would not.
# unfit        Neither a retry nor `onError` would be right: the work was done but its output cannot be kept, the
#              context does not fit the function's model, or it has lost its worker too often to be tried again.
# cancelled    It was interrupted, and gave no result.
# unstarted    It was given back before its function was called, and does not count as an attempt.
# no_receiver  The instance that a message is for does not exist, or has ended.
OutcomeKind = Literal["succeeded", "failed", "refused", "unfit", "cancelled", "unstarted", "no_receiver"]

# Beyond this many, a failure with `retry_after` counts as any other does, so that no work is put off for ever.
MAX_POSTPONEMENTS = 100

# As a duration, this many milliseconds would be over 30 years.
_SURELY_A_TIME = 10**12

# A chart can test for these failures, so they are the same on every host.
CHILD_STOPPED = {"type": "InstanceCancelledError", "message": "the child was stopped", "data": None}
TIMED_OUT = {
    "type": "TimeoutError",
    "message": "the attempt ran past its time limit, so its outcome is unknown",
    "data": None,
}


class Fault(NamedTuple):
    """`error` is what a chart sees as `event.error`."""

    error: dict[str, Any]
    traceback: str | None = None


class RetryAfter(NamedTuple):
    """What a failure has asked for: no attempt for `delay` milliseconds, and none before the time `at`."""

    delay: int = 0
    at: int = 0

    def pause(self, now: int) -> int:
        return max(self.delay, self.at - now)

    @staticmethod
    def of(error: BaseException) -> "RetryAfter | None":
        """One that cannot be read is logged, and the work is retried under its policy."""
        given = error._retry_after if isinstance(error, Failure) else None
        if given is None:
            return None
        try:
            return _read_retry_after(given)
        except ValueError:
            logger.warning("A failure's retry_after is neither a duration nor a time with a zone: %s", brief(given))
            return None


def _read_retry_after(given: Any) -> RetryAfter:
    """HTTP's header has whole seconds, or a date that ends with its zone."""
    if isinstance(given, str) and re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", given):
        return _read_retry_after(float(given) * 1000)
    if isinstance(given, int | float) and given >= _SURELY_A_TIME:
        return RetryAfter(at=instant(given))
    if isinstance(given, str) and given.rstrip().endswith("GMT"):
        from email.utils import parsedate_to_datetime  # It is slow to import, and seldom needed.

        return RetryAfter(at=instant(parsedate_to_datetime(given)))
    if isinstance(given, date) or (isinstance(given, str) and re.match(r"\s*[0-9]{4}-", given)):
        return RetryAfter(at=instant(given))
    # A wait that was worked out from a time may be over already.
    is_past = given < timedelta(0) if isinstance(given, timedelta) else isinstance(given, int | float) and given < 0
    return RetryAfter(0 if is_past else milliseconds(given))


class AttemptOutcome(NamedTuple):
    """`pause` is the milliseconds for which an unstarted task is to wait."""

    kind: OutcomeKind
    output: Any = None
    fault: Fault | None = None
    pause: int = 0
    retry_after: RetryAfter | None = None

    @staticmethod
    def of_error(error: BaseException, is_retryable: bool, fault: Fault | None = None) -> "AttemptOutcome":
        fault = fault or Fault(failure_data(error))
        if isinstance(error, ContextError) or not is_retryable:
            return AttemptOutcome("unfit" if isinstance(error, ContextError) else "refused", fault=fault)
        return AttemptOutcome("failed", fault=fault, retry_after=RetryAfter.of(error))

    @staticmethod
    def unfit(error: BaseException) -> "AttemptOutcome":
        return AttemptOutcome("unfit", fault=Fault(failure_data(error)))


SUCCEEDED = AttemptOutcome("succeeded")


def retry_delay(
    policy: Retry, overrides: Mapping[str, Any] | None, failures: int, chance: Callable[[], float]
) -> int | None:
    """Decide on a retry, for every host and every kind of work.

    Returns the milliseconds to wait after this many `failures`, or `None` if the work has failed for good. `overrides`
    is the chart's own `retry`, and `chance` gives the jitter.
    """
    policy = overridden(policy, overrides)
    return None if failures > policy.max_retries else delay_after(policy, failures, chance())


@dataclass(slots=True, kw_only=True)
class Failures:
    """The failed attempts at one piece of work: those that count against its policy, and those that asked to wait."""

    failures: int = 0
    postponements: int = 0

    def add_failure(
        self,
        outcome: AttemptOutcome,
        policy: Retry,
        overrides: Mapping[str, Any] | None,
        chance: Callable[[], float],
        now: int,
    ) -> int | None:
        """Count a failure that may be retried. Returns the milliseconds to wait, or `None` if it is the last."""
        asked = outcome.retry_after.pause(now) if outcome.retry_after else None
        if asked is not None and self.postponements < MAX_POSTPONEMENTS:
            self.postponements += 1
            return asked
        self.failures += 1
        delay = retry_delay(policy, overrides, self.failures, chance)
        return None if delay is None else max(delay, asked or 0)


def time_limit(policy: Retry, overrides: Mapping[str, Any] | None) -> int | None:
    """The milliseconds that one attempt may take."""
    timeout = overrides.get("timeout", policy.timeout) if overrides else policy.timeout
    return None if timeout is None else milliseconds(timeout)


@dataclass(slots=True)
class Supervision:
    """What a stop and a time limit do to a running function, which a host can interrupt but cannot end.

    A function is interrupted only once, since a second cancellation would cut its clean-up short.
    """

    settles: bool
    is_stopped: bool = False
    is_overdue: bool = False

    @property
    def is_interrupted(self) -> bool:
        return self.is_stopped or self.is_overdue

    def stop(self) -> bool:
        """Its state was left. The result says whether to interrupt it now."""
        was_interrupted, self.is_stopped = self.is_interrupted, True
        return not was_interrupted

    def time_out(self) -> bool:
        """Its time is up, which ends the attempt unless it `settles`. The result says whether to interrupt it now."""
        was_interrupted, self.is_overdue = self.is_interrupted, True
        return not was_interrupted

    def outcome(self, own: AttemptOutcome) -> AttemptOutcome:
        """An attempt that is overdue has failed, whatever its function goes on to do."""
        return AttemptOutcome("failed", fault=Fault(dict(TIMED_OUT))) if self.is_overdue else own
