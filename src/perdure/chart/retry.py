"""How often, and how soon, failed work is tried again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from perdure.chart.durations import Duration, milliseconds
from perdure.errors import DataError

Backoff = Literal["exponential", "linear", "fixed"]


@dataclass(frozen=True, slots=True)
class Retry:
    """How often, and how soon, failed work is tried again. A duration is milliseconds, a `timedelta` or text.

    Attributes:
        max_retries: How many attempts may follow the first.
        base_delay: The wait after the first failure.
        max_delay: The longest wait. By default an hour, or `base_delay` if that is longer.
        backoff: Whether the wait doubles with each failure, grows by `base_delay`, or stays the same.
        jitter: The largest share of a wait that is taken off at random, from 0 to 1.
        timeout: The time limit of each attempt. By default there is none.

    Raises:
        DataError: A setting is out of range, or is not a duration.

    Example:
        ```python
        engine = perdure.Engine(url, [order], retry=perdure.Retry(max_retries=3, base_delay="10s", timeout="1m"))
        ```
    """

    max_retries: int = 5
    base_delay: Duration = "1s"
    max_delay: Duration | None = None
    backoff: Backoff = "exponential"
    jitter: float = 0.2
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        if type(self.max_retries) is not int or self.max_retries < 0:
            raise DataError(f"max_retries is {self.max_retries!r}, but must be a whole number from 0")
        if self.backoff not in get_args(Backoff):
            raise DataError(f"backoff is {self.backoff!r}, but must be 'exponential', 'linear' or 'fixed'")
        if type(self.jitter) not in (int, float) or not 0 <= self.jitter <= 1:
            raise DataError(f"jitter is {self.jitter!r}, but must be between 0 and 1")
        milliseconds(self.base_delay)
        for duration in (self.max_delay, self.timeout):
            if duration is not None:
                milliseconds(duration)


def overridden(policy: Retry, settings: Mapping[str, Any] | None) -> Retry:
    """A chart's `retry` names only the settings in which it differs from the host's policy."""
    return replace(policy, **settings) if settings else policy


def longest_delay(policy: Retry) -> int:
    if policy.max_delay is None:
        return max(3_600_000, milliseconds(policy.base_delay))
    return milliseconds(policy.max_delay)


def delay_after(policy: Retry, failures: int, chance: float = 0.0) -> int:
    """Milliseconds to wait after the given number of failures. `chance`, from 0 to 1, chooses the jitter."""
    factor = {"exponential": 1 << min(failures - 1, 64), "linear": failures, "fixed": 1}[policy.backoff]
    delay = min(milliseconds(policy.base_delay) * factor, longest_delay(policy))
    return round(delay * (1 - policy.jitter * chance))
