"""What the database has of one round once that has settled, beside the record that was kept outside it."""

from dataclasses import dataclass, field

from perdure import AuditEntry, StreamItem
from tests.faults.operations import ORDERS, Script
from tests.faults.plan import Round

CHECKPOINT_INTERVAL = 100


@dataclass
class Account:
    """An account or its child. `journal` has (version, event id, step), and `replays` the steps at some versions."""

    parent: str | None
    unfinished: str | None
    steps: list[str]
    journal: list[tuple[int, str | None, str]]
    replays: dict[int, list[str]]
    replays_to_stored_state: bool


@dataclass
class Typed:
    """An order or a job. `problems` are those that `verify` finds."""

    status: str
    unfinished: str | None
    version: int
    context: dict
    stream: list[StreamItem] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass
class Evidence:
    """Lists are in the order written. Orders, jobs and audits go by kind, which is the id without the round.

    Attributes:
        acknowledged: The senders' (tag, outcome, version).
        outcomes: The operator's, by the name of the call and then of the message.
        effects: (instance, name, key).
        sightings: (instance, what, value).
        found: The ids that each query of the index gave, and `counted` how many orders it counted.
        letters: The event ids of the dead letters.
        earlier_attempts: (function, customer, began, ended) of the attempts that recent rounds kept.
    """

    round: Round
    script: Script
    acknowledged: list[tuple[int, str, int]] = field(default_factory=list)
    outcomes: dict[str, dict[str, str]] = field(default_factory=dict)
    effects: list[tuple[str, str, str]] = field(default_factory=list)
    sightings: list[tuple[str, str, str]] = field(default_factory=list)
    accounts: dict[str, Account] = field(default_factory=dict)
    typed: dict[str, Typed] = field(default_factory=dict)
    audits: dict[str, list[AuditEntry]] = field(default_factory=dict)
    found: dict[str, list[str]] = field(default_factory=dict)
    counted: int = 0
    letters: list[str] = field(default_factory=list)
    own_rows: list[int] = field(default_factory=list)
    earlier_attempts: list[tuple[str, str, float, float]] = field(default_factory=list)

    @property
    def attempts(self):
        kept = [(name, it.context) for it in self.typed.values() for name in ("payment", "service")]
        return [(name, it["customer"], it[name]["began"], it[name]["ended"]) for name, it in kept if it.get(name)]


# By name: the conditions on the index, and the same as a test of a context.
QUERIES = {
    "of one customer": ({"customer": "c0"}, lambda context: context["customer"] == "c0"),
    # Only their readings take the orders over this bound.
    "over a bound": ({"cents__gt": 500}, lambda context: context["cents"] > 500),
}


def unfinished(it):
    left = (it.incident, it.timers, it.unfinished_effects, it.waiting_events)
    if it.status == "active" or any(left):
        return f"{it.status} in {it.state}; incident, timers, effects and waiting events: {left}"


def _step_of(event):
    if event["type"].startswith("xstate.timer."):
        return "timer"
    return f"{event['type']}/{event.get('tag', event.get('output'))}"


def _account(engine, it):
    entries = () if it.parent else engine.history(it.id, after=1)
    journal = [(each.version, each.event_id, _step_of(each.event)) for each in entries if each.outcome != "operator"]
    # A replay begins at a checkpoint, so it takes the version before each to cover the whole journal.
    ends = range(CHECKPOINT_INTERVAL - 1, it.version, CHECKPOINT_INTERVAL)
    replays = {version: engine.snapshot_at(it.id, version).context["steps"] for version in ends}
    is_same = engine.snapshot_at(it.id, it.version) == it.snapshot
    left = unfinished(it) or (None if it.status == "done" else it.status)
    return Account(it.parent, left, it.context.get("steps", []), journal, replays, is_same)


def _typed(engine, it):
    typed = Typed(it.status, unfinished(it), it.version, it.context)
    if it.chart == "order":
        typed.stream = list(engine.stream(it.id, timeout=0))
        typed.problems = engine.verify(it.id).problems.get(it.id, [])
    return typed


def gather(evidence, engine, instances):
    """Add what the database has. It is safe to repeat."""
    script, of_round = evidence.script, {"round": evidence.round.number}
    for it in instances:
        if it.chart in ("order", "job"):
            evidence.typed[it.id.partition("-")[2]] = _typed(engine, it)
        else:
            evidence.accounts[it.id] = _account(engine, it)
    evidence.audits = {kind: engine.audit(script.id(kind)) for kind in ORDERS}
    for name, (where, _) in QUERIES.items():
        evidence.found[name] = [it.id for it in engine.list(chart="order", where=where | of_round, order_by="cents")]
    evidence.counted = engine.count(chart="order", where=of_round)
