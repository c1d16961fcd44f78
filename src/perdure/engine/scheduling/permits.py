"""Holding the limits across workers, with no lock that anyone waits for.

An attempt under a limit has permits, which are rows that go with its lease. A rate is kept by the time of its latest
start. A worker books starts a little ahead, and makes each call at its time or not at all, so the rate holds
for the calls themselves, however slow a commit or a worker is. It cancels a booking for which it has made no call.

Workers that have different charts cannot take turns for each other. So one that books a start while work waits which it
cannot run offers the next start to the others, who may book it a little sooner than it will. If none does, no time is
lost. `tickets.py` does as much for a `concurrency`. Times here are in microseconds.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure.engine.limits import Bound, Limit, parts_of
from perdure.engine.scheduling.tickets import Tickets
from perdure.engine.settings import Settings
from perdure.engine.store import flows
from perdure.engine.store.base import Session
from perdure.engine.store.flows import Booking

UNLIMITED = 1 << 30
# One commit books the starts of at least this long a time. A booked start holds a slot, so it is short.
_LOOKAHEAD = 20_000
# Where commits are slow it books for this many times their length, so that the next comes before those run out.
_LOOKAHEAD_IN_LEADS = 3
# The most by which a start that was offered may be booked sooner.
_HEAD_START = 250_000
# The rest of a rate's tolerance is left for a call's way to its provider.
_USED_TOLERANCE = 0.8


class Window(NamedTuple):
    """When a call may start, in `Settings.seconds`. It was booked at `booked_at`, at least `lead` ahead."""

    opens: float
    closes: float
    booked_at: float
    lead: float


class Permit(NamedTuple):
    """One attempt's share of its function's limits: each bound with the part of its key, and the time of its start."""

    function: str
    lease: str
    shares: list[tuple[Bound, str]]
    start: int
    window: Window | None

    def rows(self, instance: str) -> Iterator[tuple[str, str, str]]:
        lease = self.lease
        yield instance, lease, self.function
        yield from (
            (instance, lease + part, it.permit_name(part)) for it, part in self.shares if part and it.concurrency
        )

    def is_under(self, function: str | None, limit_keys: str) -> bool:
        """Whether it counts against one of these keys or, with none, against the function."""
        parts = parts_of(limit_keys)
        return function == self.function and (not parts or any(part in parts for _, part in self.shares))

    def bookings(self) -> list[Booking]:
        rated = ((bound, part) for bound, part in self.shares if bound.interval)
        return [Booking(it.rate_name(part), self.start, self.start + it.interval, self.lease) for it, part in rated]


@dataclass(slots=True)
class Pace:
    """What a worker remembers of the starts that it books."""

    # In seconds: how long the latest claims under a rate took to reach their jobs.
    lead: float = 0.0
    # The bookings for which it will make no call. Any of its threads may add to them.
    unused: set[Booking] = field(default_factory=set)
    # The functions for which a chart waits that it does not have, and its latest starts that came with an offer.
    unserved: set[str | None] = field(default_factory=set)
    offers: deque[int] = field(default_factory=lambda: deque(maxlen=1000))
    # Whether a chart that it does not have has been without a worker for a whole lease.
    has_unattended_chart: bool = False
    tickets: Tickets = field(default_factory=Tickets)

    def give_up(self, permits: Iterable[Permit | None]) -> None:
        self.unused.update([booking for permit in permits if permit for booking in permit.bookings()])

    def cancel_unused(self, session: Session) -> None:
        flows.cancel_times(session, cancelled := self.unused.copy())
        self.unused.difference_update(cancelled)


class Permits:
    """What the limits allow at one moment, less what has been taken. Each count and time is read when it is needed."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        pace: Pace | None = None,
        bounds: Mapping[str, Sequence[Bound]] | None = None,
        now: int | None = None,
    ) -> None:
        """A caller that takes no permit may give the millisecond `now`, which saves asking the database."""
        self.session, self.bounds = session, settings.bounds if bounds is None else bounds
        # The database's time was read at some moment between these two.
        self.asked_at = settings.seconds()
        self.now, self.told_at = (settings.now(session) if now is None else now) * 1000, settings.seconds()
        self.pace = pace or Pace()
        lead = self.pace.lead
        self.lead, self.lookahead = (
            (0.0, 0) if settings.clock else (lead, max(_LOOKAHEAD, int(_LOOKAHEAD_IN_LEADS * lead * 1e6)))
        )
        self.earliest = self.now + int(self.lead * 1e6)
        self.running: dict[str, int] = {}
        self.next_starts: dict[str, int] = {}
        # A test's clock stands still, so a ticket would never end.
        self.contested = set() if settings.clock else self.pace.unserved
        # Only a worker that has its chart can end a lease. One that holds another lease on that instance would have
        # done so within a lease's length, so after that none of the instance's attempts can be alive.
        self.leased_at = self.now // 1000 - settings.lease if self.pace.has_unattended_chart else None
        # By a ticket's name: how many shares are to be left for other workers.
        self.ahead = Counter[str]()
        # The rates whose next start another worker has offered.
        self.offered: set[str] = set()
        # Of the limits that were found to allow nothing: whether one was full, and the seconds until a rate opens.
        self.is_crowded, self.opens_in = False, math.inf

    def _shares(self, function: str, limit_keys: str) -> list[tuple[Bound, str]]:
        parts = ((bound, bound.part_in(limit_keys)) for bound in self.bounds.get(function, ()))
        return [(bound, part) for bound, part in parts if part is not None]

    def read(self, function: str, keys: Iterable[str]) -> None:
        """Read what is needed for all these `limit_keys` in few queries."""
        self._read([share for each in set(keys) for share in self._shares(function, each)])

    def _read(self, shares: Sequence[tuple[Bound, str]]) -> None:
        if names := {it.permit_name(part) for it, part in shares if it.concurrency} - self.running.keys():
            self.running |= dict.fromkeys(names, 0) | self.session.permits(names, self.leased_at)
            if contested := self._ticket_names(shares):
                self.ahead |= self.pace.tickets.count_ahead(self.session, contested, self.now)
        if rated := [(it, part) for it, part in shares if it.interval and it.rate_name(part) not in self.next_starts]:
            names = {
                name for it, part in rated for name in (it.rate_name(part), it.hold_name(part), it.offer_name(part))
            }
            times = flows.latest_times(self.session, names)
            for bound, part in rated:
                after_last = times.get(name := bound.rate_name(part), -bound.interval) + bound.interval
                self.next_starts[name] = max(after_last, times.get(bound.hold_name(part), 0))
                if (at := times.get(bound.offer_name(part))) and at == times.get(name) and at not in self.pace.offers:
                    self.offered.add(name)

    def _ticket_names(self, shares: Iterable[tuple[Bound, str]]) -> set[str]:
        return {it.ticket_name(part) for it, part in shares if it.concurrency and it.function in self.contested}

    def room(self, function: str | None, limit_keys: str = "") -> int:
        """How many more attempts may be claimed. Without keys, only the limits on the whole function count."""
        shares, room = self._shares(function or "", limit_keys), UNLIMITED
        self._read(shares)
        for bound, part in shares:
            if bound.concurrency:
                free = bound.concurrency - self.running[bound.permit_name(part)]
                if bound.function in self.contested and (free := free - self.ahead[bound.ticket_name(part)]) <= 0:
                    self.pace.tickets.wanted[bound.ticket_name(part)] = bound.function
                room = min(room, free)
                self.is_crowded = self.is_crowded or free <= 0
            if bound.interval:
                ahead = max(self.next_starts[name := bound.rate_name(part)] - self.earliest, 0)
                if name in self.offered and self.lookahead:
                    ahead -= min(max(bound.interval, self.lookahead), _HEAD_START)
                room = min(room, (self.lookahead - ahead) // bound.interval + 1)
                if ahead > self.lookahead:
                    self.opens_in = min(self.opens_in, (ahead - self.lookahead / 2) / 1e6)
        return max(room, 0)

    def holding(self, function: str, limit_keys: str) -> list[Limit]:
        """The limits that keep an attempt from starting at this moment."""
        self._read(shares := self._shares(function, limit_keys))
        return [
            limit
            for bound, part in shares
            for limit in bound.limits
            if (limit.concurrency and self.running[bound.permit_name(part)] >= limit.concurrency)
            or (limit.rate and self.next_starts[bound.rate_name(part)] > self.now)
        ]

    def take(self, function: str, limit_keys: str, lease: str) -> Permit:
        """Take one of what `room` has found."""
        shares = self._shares(function, limit_keys)
        rated = [(bound, part) for bound, part in shares if bound.interval]
        start = max([self.earliest, *(self.next_starts[bound.rate_name(part)] for bound, part in rated)])
        window = None
        if rated:
            wait, tolerance = (start - self.now) / 1e6, min(bound.tolerance for bound, _ in rated) / 1e6
            closes = self.asked_at + wait + tolerance * _USED_TOLERANCE
            window = Window(self.told_at + wait, closes, self.asked_at, self.lead)
        permit = Permit(function, lease, shares, start, window)
        _count(permit, self.running, self.next_starts)
        return permit

    def reserve(self, wanted: Mapping[str, list[Permit]]) -> set[str]:
        """Judge again under each function's lock, which is held only for the write. Returns the instances refused."""
        functions = sorted({permit.function for permits in wanted.values() for permit in permits})
        locked = {function for function in functions if self.session.try_lock_name(function)}
        self.running, self.next_starts = {}, {}
        self._read([share for permits in wanted.values() for permit in permits for share in permit.shares])
        refused, booked = set(), dict[str, Booking]()
        for id, permits in wanted.items():
            added = Counter[str]()
            for permit in permits:
                if permit.function not in locked or not self._still_fits(permit, added):
                    refused.add(id)
                _count(permit, added, {})
            if id not in refused:
                for row in (row for permit in permits for row in permit.bookings()):
                    # The last of several starts stands for them all, so it stays even if its own call is not made.
                    booked[row.name] = row._replace(lease=None) if row.name in booked else row
                booked |= {row.name: row for permit in permits for row in self._offers(permit)}
                self.running |= {name: self.running[name] + count for name, count in added.items()}
                if self.pace.tickets.held:
                    taken = [it.ticket_name(part) for permit in permits for it, part in permit.shares]
                    self.pace.unused.update(self.pace.tickets.hand_in(taken))
        if booked:
            flows.add_times(self.session, booked.values())
            flows.forget_times(self.session, self.now, len(booked))
        return refused

    def _offers(self, permit: Permit) -> Iterator[Booking]:
        for bound, part in permit.shares if permit.function in self.pace.unserved else ():
            if bound.interval:
                self.pace.offers.append(permit.start)
                yield Booking(bound.offer_name(part), permit.start, permit.start + bound.interval)

    def _still_fits(self, permit: Permit, added: Counter[str]) -> bool:
        return not any(
            (it.concurrency and self.running[name := it.permit_name(part)] + added[name] >= it.concurrency)
            or (it.interval and self.next_starts[it.rate_name(part)] > permit.start)
            for it, part in permit.shares
        )


def _count(permit: Permit, running: dict[str, int], next_starts: dict[str, int]) -> None:
    for bound, part in permit.shares:
        if bound.concurrency:
            running[bound.permit_name(part)] += 1
        if bound.interval:
            next_starts[bound.rate_name(part)] = permit.start + bound.interval


def next_lead(lead: float, window: Window, now: float, most: float) -> float:
    """How far ahead to book, once a claim has reached its job. One slow commit only doubles that."""
    return max(lead * 0.9, min(now - window.booked_at, 2 * window.lead + 0.05, most))
