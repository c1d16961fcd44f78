"""The whole state of a machine at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from perdure.chart.data import Event, copy
from perdure.core.configuration import Configuration, StateValue

Status = Literal["active", "done", "error", "stopped"]

FORMAT = 1
RELEASE = "xstate.release"
STOP = "xstate.stop"
XSTATE_6_STOP = "@xstate.stop"
# What relatives tell each other for `onSnapshot` and `systemId`. `relatives.py` explains them.
WATCH, SNAPSHOT, ROUTE = "xstate.watch", "xstate.snapshot.", "xstate.route"
BETWEEN_RELATIVES = (WATCH, SNAPSHOT, ROUTE)
# Marks on the timer of a delayed send: it was made just before its child's start, or its child has ended since.
FOR_NEXT_CHILD, CHILD_ENDED = "for_next_child", "child_ended"


@dataclass(slots=True)
class Ledger:
    """All of a snapshot except its states and context. Snapshots share it when a transition leaves it unchanged.

    Every timer and actor has a token from `serial`, which tells it from one that an earlier entry started.
    """

    status: Status = "active"
    output: Any = None
    error: dict[str, Any] | None = None
    input: Any = None
    serial: int = 0
    history: dict[str, list[str]] = field(default_factory=dict)
    timers: dict[str, dict[str, Any]] = field(default_factory=dict)
    deadlines: dict[str, dict[str, Any]] = field(default_factory=dict)
    actors: dict[str, dict[str, Any]] = field(default_factory=dict)
    fans: dict[str, dict[str, Any]] = field(default_factory=dict)
    deferred: list[Event] = field(default_factory=list)
    # The position in `deferred` of the next event to offer again.
    released: int | None = None
    # If a parent watches its snapshots, the `actor` and `token` by which the parent knows it.
    watcher: dict[str, Any] | None = None
    # Whether there are no deferred events, deadlines or watcher to look at after a transition.
    plain: bool = True
    # `actor_id` clears this once it has found that no migration renamed an actor, so that it need not search again.
    may_have_renames: bool = field(default=True, compare=False)

    def draft(self) -> "Ledger":
        """A copy whose collections may be changed. Their members are shared, so replace those and never edit them."""
        return Ledger(
            self.status,
            self.output,
            self.error,
            self.input,
            self.serial,
            self.history.copy(),
            self.timers.copy(),
            self.deadlines.copy(),
            self.actors.copy(),
            self.fans.copy(),
            self.deferred.copy(),
            self.released,
            self.watcher,
            may_have_renames=self.may_have_renames,
        )

    def actor_id(self, started_as: str, token: Any) -> str:
        """An actor's id now, which a migration may have changed while it ran."""
        if not self.may_have_renames or self.actors.get(started_as, {}).get("token") == token:
            return started_as
        renamed = {(actor["was"], actor["token"]): id for id, actor in self.actors.items() if "was" in actor}
        self.may_have_renames = bool(renamed)
        return renamed.get((started_as, token), started_as) if isinstance(token, int) else started_as

    def is_for_running_child(self, timer: dict[str, Any]) -> bool:
        """Whether a timer sends to one particular child. One that was set while none ran is for any with the id."""
        actor = self.actors.get(timer["target"]) if timer.get("to") == "child" else None
        return actor is not None and (actor["token"] < timer["token"] or FOR_NEXT_CHILD in timer)

    def seal(self) -> None:
        """Update `plain`, once a draft's changes are complete."""
        self.plain = not (self.deferred or self.deadlines or self.watcher)


_BLANK = Ledger()
LEDGER_DEFAULTS = {
    each.name: getattr(_BLANK, each.name) for each in fields(Ledger) if each.name not in ("plain", "may_have_renames")
}


class Snapshot:
    """A machine's whole state at one moment. Treat it, and the data in it, as read-only.

    Attributes:
        context: The machine's data.
    """

    __slots__ = ("configuration", "context", "ledger")

    def __init__(self, configuration: Configuration, context: dict[str, Any], ledger: Ledger) -> None:
        self.configuration = configuration
        self.context = context
        self.ledger = ledger

    @property
    def value(self) -> StateValue:
        """The active states as XState gives them: `"idle"` or `{"processing": "packing"}`."""
        return self.configuration.value()

    @property
    def state(self) -> str:
        """The paths of the active leaves, joined by commas in document order."""
        return self.configuration.text

    @property
    def status(self) -> Status:
        """`active` while the machine runs, and then `done`, `error` or `stopped`."""
        return self.ledger.status

    @property
    def output(self) -> Any:
        """The machine's output once its status is `done`, and otherwise `None`."""
        return self.ledger.output

    @property
    def error(self) -> dict[str, Any] | None:
        """The `type`, `message` and `data` of the failure if the status is `error`, and otherwise `None`."""
        return self.ledger.error

    @property
    def tags(self) -> frozenset[str]:
        """The tags of all active states."""
        return self.configuration.tags

    @property
    def accepts(self) -> list[str]:
        """The event types and wildcards that an active state has a transition for, whatever its guard says."""
        states = self.configuration.states if self.status == "active" else ()
        found = (event for state in states for event, each in state.on.items() if not all(t.defers for t in each))
        return sorted({event for event in found if not event.startswith("xstate.")})

    @property
    def release(self) -> Event | None:
        """If a deferred event can now be offered again, the event that does so. Apply it before any other."""
        return None if self.ledger.released is None else {"type": RELEASE}

    def matches(self, state: str | Mapping[str, Any]) -> bool:
        """Say whether a state is active.

        Args:
            state: A path such as `"processing.packing"`, or a part of a `value` such as `{"processing": "packing"}`.

        Returns:
            Whether every state that it names is active.
        """
        return self.configuration.matches(state)

    def to_json(self) -> dict[str, Any]:
        """Plain JSON data, which `Machine.restore` turns back into this snapshot."""
        chart = self.configuration.chart
        head = {"format": FORMAT, "chart": chart.id, "version": chart.version, "status": self.status}
        return {**head, **copy({**frame(self), "context": self.context})}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        return f"Snapshot(state={self.state!r}, status={self.status!r}, context={self.context!r})"

    def _repr_svg_(self) -> str | None:
        from perdure.analysis.diagram import for_notebook

        return for_notebook(self.configuration.chart, self)


def frame(snapshot: Snapshot) -> dict[str, Any]:
    """A snapshot's data without its context, not copied."""
    return {"value": snapshot.configuration.value(), **ledger_data(snapshot.ledger)}


def ledger_data(ledger: Ledger) -> dict[str, Any]:
    return {name: value for name, default in LEDGER_DEFAULTS.items() if (value := getattr(ledger, name)) != default}


def unmarked(timers: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The timers as release 0.1.0 kept them. It did not mark a delayed send whose child had ended."""
    return {key: {name: timer[name] for name in timer if name != CHILD_ENDED} for key, timer in timers.items()}


def copied(snapshot: Snapshot) -> Snapshot:
    ledger = Ledger(**copy(ledger_data(snapshot.ledger)))
    ledger.seal()
    return Snapshot(snapshot.configuration, copy(snapshot.context), ledger)


def next_timer(snapshot: Snapshot) -> tuple[int, Event] | None:
    """When the first timer is due, and its event. Timers due together fire in the order they were scheduled."""
    timers = snapshot.ledger.timers
    if not timers:
        return None
    due, token, key = min((timer["due"] or 0, timer["token"], key) for key, timer in timers.items())
    return due, {"type": key, "token": token}
