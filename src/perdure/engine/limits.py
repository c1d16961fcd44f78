"""Limits on a function, as users give them and as the scheduler uses them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure.chart import expressions
from perdure.chart.data import brief
from perdure.chart.durations import milliseconds
from perdure.chart.expressions import Expression
from perdure.durable.ids import digest
from perdure.errors import DataError, UsageError

_RATE = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*(?:/|per\s)\s*([0-9.]*)\s*([^\W\d].*)", re.IGNORECASE)
_READABLE = {"context", "event", "input", "params"}
# A call may start this share of its rate's period after its time, and the calls are spaced so much wider.
_MARGIN = 0.05
_SECOND = 1_000_000

# A task's `limit_keys` is a row of parts. Each is a tag that stands for one `per`, and a digest of what that gave.
_TAG_LENGTH, _PART_LENGTH = 4, 20


@dataclass(frozen=True, slots=True)
class Limit:
    """A bound on the attempts of one action or actor, among all workers. Work that waits for it holds no slot.

    `concurrency` counts leases. A dead worker's share is free again when its lease expires, or one lease later if no
    live worker has its chart. A start that it had booked still counts against the rate, since it may have been made.

    Of several rates with the same `per`, the slowest decides. While workers have different rates, as during a deploy,
    the fastest applies, and if their `per` is written differently they count separately. A process that only sends
    needs no limits, but giving it them saves a write for work that has a `per`.

    The values of `per` are compared as text. One that raises is logged, and counts as `null`. An `edit` does not change
    the value for an effect that is already waiting.

    Attributes:
        concurrency: How many may run at a time.
        rate: How many may start in a period, such as `"5/s"`, `"100/min"` or `"10/30s"`. They are spread evenly.
        per: An expression of the effect's `context`, `event`, `input` or `params`. Each of its values has a limit of
            its own. By default the limit is for the function as a whole.

    Raises:
        DataError: It has neither a concurrency nor a rate, or one of its fields cannot be read.

    Example:
        ```python
        each_account = perdure.Limit(concurrency=1, per="context.account")
        engine = perdure.Engine(url, [order], limits={"sync": [perdure.Limit(rate="5/s"), each_account]})
        ```
    """

    concurrency: int | None = None
    rate: str | None = None
    per: str | None = None

    def __post_init__(self) -> None:
        if self.concurrency is None and self.rate is None:
            raise DataError("a limit needs a concurrency or a rate")
        if self.concurrency is not None and (type(self.concurrency) is not int or self.concurrency < 1):
            raise DataError(f"concurrency is {brief(self.concurrency)}, but must be a whole number from 1")
        _count_and_period(self.rate)
        _key_expression(self.per)

    def __str__(self) -> str:
        parts = [f"{self.concurrency} at a time"] if self.concurrency else []
        return " and ".join([*parts, *filter(None, [self.rate])]) + (f" per {self.per}" if self.per else "")


# What `limits` has for one function. A number is a concurrency.
Limits = int | Limit | Sequence[int | Limit]


def _count_and_period(rate: object) -> tuple[float, int] | None:
    """The period is in microseconds."""
    if rate is None:
        return None
    parts = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    try:
        if parts and float(parts[1]) and (period := milliseconds(f"{parts[2] or 1}{parts[3]}")):
            return float(parts[1]), period * 1000
    except DataError:
        pass
    raise DataError(f"{brief(rate)} is not a rate; write it as '5/s', '100/min' or '10/30s'")


def _key_expression(per: object) -> Expression | None:
    if per is None:
        return None
    if not isinstance(per, str):
        raise DataError(f"per is {brief(per)}, but must be an expression as text, such as 'context.account'")
    expression = expressions.parse(per)
    if others := expression.reads - _READABLE:
        raise DataError(f"per cannot read {min(others)!r}; it has the effect's context, event, input and params")
    return expression


class Bound(NamedTuple):
    """The strictest of a function's limits that have the same `per`. Times are in microseconds."""

    function: str
    limits: tuple[Limit, ...]
    per: Expression | None
    tag: str
    concurrency: int | None
    # The time from one start to the next, or 0 with no rate, and how late a start may be.
    interval: int
    tolerance: int

    def part_for(self, value: str) -> str:
        return self.tag + digest(value.encode(errors="backslashreplace").decode())[: _PART_LENGTH - _TAG_LENGTH]

    def part_in(self, limit_keys: str) -> str | None:
        """`None` if this bound has a `per`, and the keys were made without it."""
        if self.per is None:
            return ""
        return next((part for part in parts_of(limit_keys) if part.startswith(self.tag)), None)

    def permit_name(self, part: str) -> str:
        return f"{self.function} {part}" if part else self.function

    def rate_name(self, part: str) -> str:
        """The name of its latest start. It is the same for any rate, so workers that differ still share it."""
        return f"{self.function} {part}"

    def offer_name(self, part: str) -> str:
        """The name of the latest start whose worker has offered the next one to the others."""
        return f"{self.function} {part}?"

    def ticket_name(self, part: str) -> str:
        return f"{self.function} {part}#"

    def hold_name(self, part: str) -> str:
        """The name of the time until which a failure has asked to wait."""
        return f"{self.function} {part}!"


def parts_of(limit_keys: str) -> list[str]:
    return [limit_keys[start : start + _PART_LENGTH] for start in range(0, len(limit_keys), _PART_LENGTH)]


def as_limits(function: str, given: object) -> tuple[Limit, ...]:
    members: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Limit) or (type(each) is int and each >= 1) for each in members):
        wanted = "a whole number from 1, a perdure.Limit, or a list of those"
        raise UsageError(f"limits[{function!r}] is {given!r:.60}, but must be {wanted}")
    return tuple(each if isinstance(each, Limit) else Limit(each) for each in members)


def bounds_of(function: str, limits: Iterable[Limit], has_margin: bool) -> tuple[Bound, ...]:
    """On a virtual clock no call is late, so it needs no margin."""
    groups: dict[str, list[Limit]] = {}
    for limit in limits:
        groups.setdefault((limit.per or "").strip(), []).append(limit)
    bounds = []
    for per, group in groups.items():
        concurrency = min((each.concurrency for each in group if each.concurrency), default=None)
        rates = list(filter(None, (_count_and_period(each.rate) for each in group)))
        spans = [(period + min(period * _MARGIN, _SECOND) * has_margin) / count for count, period in rates]
        tolerance = min((min(max(period, _SECOND) * _MARGIN, _SECOND) for _, period in rates), default=0)
        key, tag = (_key_expression(per), digest(per)[:_TAG_LENGTH]) if per else (None, "")
        interval = math.ceil(max(spans, default=0))
        bounds.append(Bound(function, tuple(group), key, tag, concurrency, min(interval, 1 << 60), int(tolerance)))
    return tuple(bounds)
