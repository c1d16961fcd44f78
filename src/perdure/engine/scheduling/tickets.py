"""How workers that have different charts take turns under one `concurrency`.

The worker that frees a share is the first to know, and would keep it for as long as it has work. So one that finds the
limit full, while work waits that it cannot run, stores a ticket. Each worker leaves a share free for every ticket that
is older than its own, and gives its own up when it takes a share. Times here are in microseconds.
"""

from collections import Counter
from collections.abc import Collection, Container
from dataclasses import dataclass, field

from perdure.engine.store import flows
from perdure.engine.store.base import Session
from perdure.engine.store.flows import Booking

# A ticket that is not renewed ends after this long, so a worker that has died keeps a share unused no longer.
LIFETIME = 3_000_000


@dataclass(slots=True)
class Tickets:
    """One worker's tickets, by the names of their limits."""

    held: dict[str, Booking] = field(default_factory=dict)
    # The limits that it has found full since it last renewed its tickets, each with its function.
    wanted: dict[str, str] = field(default_factory=dict)

    def count_ahead(self, session: Session, names: Collection[str], now: int) -> Counter[str]:
        own = {name: ticket.at for name, ticket in self.held.copy().items() if ticket.ends > now}
        return Counter(name for name, at in flows.tickets(session, names, now) if at < own.get(name, at + 1))

    def hand_in(self, names: Collection[str]) -> list[Booking]:
        """Returns the tickets, whose rows are then to be deleted."""
        return [ticket for name in names if (ticket := self.held.pop(name, None))]

    def renew(self, session: Session, functions: Container[str | None], now: int) -> None:
        """`functions` are those for which this worker has waiting work and a free slot."""
        names, self.wanted = [name for name, function in self.wanted.copy().items() if function in functions], {}
        self.held = {name: ticket for name, ticket in self.held.copy().items() if ticket.ends > now}
        tickets = (self.held.get(name, Booking(name, now, now, "ticket")) for name in names)
        if renewed := [it._replace(ends=now + LIFETIME) for it in tickets if it.ends < now + LIFETIME // 2]:
            flows.put_tickets(session, renewed, now)
            self.held |= {ticket.name: ticket for ticket in renewed}
