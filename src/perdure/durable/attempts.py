"""The rules for one attempt: how it can end, what its time limit does, and whether another follows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from perdure.chart.durations import milliseconds
from perdure.chart.retry import Retry, delay_after, overridden
from perdure.core.calling import ContextError, failure_data

# succeeded    The function returned, or the message was delivered.
# failed       It raised, and another attempt may do better.
# refused      It raised, and another attempt would not.
# unfit        Neither a retry nor `onError` would be right: the work was done but its output cannot be kept, the
#              context does not fit the function's model, or it has lost its worker too often to be tried again.
# cancelled    It was interrupted, and gave no result.
# unstarted    It was given back before its function was called, and does not count as an attempt.
# no_receiver  The instance that a message is for does not exist, or has ended.
OutcomeKind = Literal["succeeded", "failed", "refused", "unfit", "cancelled", "unstarted", "no_receiver"]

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


class AttemptOutcome(NamedTuple):
    """`pause` is the milliseconds for which an unstarted task is to wait."""

    kind: OutcomeKind
    output: Any = None
    fault: Fault | None = None
    pause: int = 0

    @staticmethod
    def of_error(error: BaseException, is_retryable: bool, traceback: str | None = None) -> "AttemptOutcome":
        return AttemptOutcome(kind_of_error(error, is_retryable), fault=Fault(failure_data(error), traceback))

    @staticmethod
    def unfit(error: BaseException) -> "AttemptOutcome":
        return AttemptOutcome("unfit", fault=Fault(failure_data(error)))


SUCCEEDED = AttemptOutcome("succeeded")


def kind_of_error(error: BaseException, is_retryable: bool) -> OutcomeKind:
    return "unfit" if isinstance(error, ContextError) else "failed" if is_retryable else "refused"


def retry_delay(
    policy: Retry, overrides: Mapping[str, Any] | None, failures: int, chance: Callable[[], float]
) -> int | None:
    """Decide on a retry, for every host and every kind of work.

    Returns the milliseconds to wait after this many `failures`, or `None` if the work has failed for good. `overrides`
    is the chart's own `retry`, and `chance` gives the jitter.
    """
    policy = overridden(policy, overrides)
    return None if failures > policy.max_retries else delay_after(policy, failures, chance())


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
