"""Holds what the database has after a fault run against the plan, and against the record kept outside it."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import psycopg

from tests.faults.application import AUDIT_EFFECTS, PARTS
from tests.faults.hearts import longest_stalls
from tests.faults.lives import STEPS, Life
from tests.faults.logs import Tail, acknowledgements_of, beats_of, effects_of, touches_of

CHECKPOINT_INTERVAL = 100
# In seconds. A heart may have to wait out several faults in a row, each for a lease or a lock, on a busy machine.
LONGEST_STALL = 20
_CHARTS_WITHOUT_END = ("timed", "scheduled", "life", "offspring")


@dataclass
class Stored:
    """An instance. `journal` has (version, event id, step), and `replays` the steps rebuilt at some past versions."""

    parent: str | None
    unfinished: str | None
    steps: list[str]
    journal: list[tuple[int, str | None, str]]
    replays: dict[int, list[str]]
    replays_to_stored_state: bool


@dataclass
class Watched:
    """What the supervisor saw: the lives that it purged, when no server took writes, and when the run ended."""

    lives: list[Life]
    outages: list[tuple[float, float]]
    end: float


@dataclass
class Evidence:
    """`acknowledged` has (tag, outcome, version), and `effects` has (instance, name, key), in the order written.

    `beats` has (heart, time), and `touches` has (id, life, tag).
    """

    acknowledged: list[tuple[int, str, int]]
    effects: list[tuple[str, str, str]]
    instances: dict[str, Stored]
    own_rows: list[int]
    beats: list[tuple[str, float]]
    touches: list[tuple[str, int, str]]
    watched: Watched

    @property
    def stalls(self):
        return longest_stalls(self.beats, self.watched.outages, self.watched.end)


def every(engine, **filters):
    after = None
    while page := engine.list(after=after, limit=1000, **filters):
        yield from page
        after = page[-1].cursor


def planned(engine):
    return (it for it in every(engine) if it.chart not in _CHARTS_WITHOUT_END)


def unfinished(it):
    left = (it.incident, it.timers, it.unfinished_effects, it.waiting_events)
    if it.status != "done" or any(left):
        return f"{it.status} in {it.state}; incident, timers, effects and waiting events: {left}"


def _step_of(event):
    if event["type"].startswith("xstate.timer."):
        return "timer"
    return f"{event['type']}/{event.get('tag', event.get('output'))}"


def _as_journaled(steps):
    """The journal names a timer, not the event that it raises."""
    return ["timer" if step.startswith("RING/") else step for step in steps]


def _stored(engine, it):
    journal = [
        (entry.version, entry.event_id, _step_of(entry.event))
        for entry in engine.history(it.id)
        if entry.version > 1 and entry.outcome != "operator"
    ]
    # A replay begins at a checkpoint, so it takes the version before each to cover the whole journal.
    ends = range(CHECKPOINT_INTERVAL - 1, it.version, CHECKPOINT_INTERVAL)
    replays = {version: engine.snapshot_at(it.id, version).context["steps"] for version in ends}
    is_same = engine.snapshot_at(it.id, it.version) == it.snapshot
    return Stored(it.parent, unfinished(it), it.context.get("steps", []), journal, replays, is_same)


def gather(plan, engine, url, folder, watched):
    acknowledged = []
    for sender, calls in enumerate(plan.calls):
        for call, line in zip(calls, Tail(acknowledgements_of(folder, sender)).read(), strict=False):
            for event, receipt in zip(call.events, line, strict=True):
                outcome, version = receipt.split(":")
                acknowledged.append((event.tag, outcome, int(version)))
    with psycopg.connect(url) as connection:
        own_rows = [tag for (tag,) in connection.execute("SELECT tag FROM payments")]
    effects = [tuple(line) for line in Tail(effects_of(folder)).read()]
    beats = [(heart, float(moment)) for heart, moment in Tail(beats_of(folder)).read()]
    touches = [(id, int(life), tag) for id, life, tag in Tail(touches_of(folder)).read()]
    instances = {it.id: _stored(engine, it) for it in planned(engine)}
    return Evidence(acknowledged, effects, instances, own_rows, beats, touches, watched)


def violations(plan, evidence):
    checks = (_instances, _acknowledgements, _events, _order, _own_rows, _keys, _effects, _journals, _lives, _stalls)
    return [violation for check in checks for violation in check(plan, evidence)]


def _once_each(what, expected, found):
    expected, found = set(expected), Counter(found)
    yield from (f"lost: {what} {each}" for each in sorted(expected - found.keys()))
    yield from (f"doubled: {what} {each}" for each, count in found.items() if count > 1)
    yield from (f"unexpected: {what} {each}" for each in found if each not in expected)


def _accounts(plan, evidence):
    return [(id, events, evidence.instances[id]) for id, events in plan.accounts.items() if id in evidence.instances]


def _instances(plan, evidence):
    instances = evidence.instances
    yield from _once_each("account", plan.accounts, [id for id, it in instances.items() if not it.parent])
    yield from _once_each("the child of", plan.accounts, [it.parent for it in instances.values() if it.parent])
    yield from (f"stuck: {id} is {it.unfinished}" for id, it in instances.items() if it.unfinished)


def _acknowledgements(plan, evidence):
    journaled = {(event_id, version) for it in evidence.instances.values() for version, event_id, _ in it.journal}
    seen = set()
    for tag, outcome, version in evidence.acknowledged:
        if outcome not in ("applied", "waiting", "duplicate"):
            yield f"unexpected: event {tag} was acknowledged as {outcome}"
        elif outcome != "duplicate" and tag in seen:
            yield f"doubled: event {tag} was acknowledged, and later taken as new"
        elif outcome == "applied" and (str(tag), version) not in journaled:
            yield f"lost: event {tag} was acknowledged as version {version}, which the journal does not bear out"
        seen.add(tag)
    if len(seen) < len(plan.events):
        yield f"stuck: {len(plan.events) - len(seen)} events were never acknowledged"


def _events(plan, evidence):
    """Each event, timer, child's message and child's result was applied once."""
    for id, events, it in _accounts(plan, evidence):
        yield from _once_each(f"{id}'s step", [step for event in events for step in event.steps], it.steps)


def _order(plan, evidence):
    for id, events, it in _accounts(plan, evidence):
        chains = defaultdict(list)
        for event in sorted(events, key=lambda event: event.sequence_id or 0):
            sender = f"sender {event.tag % plan.sizes.senders}"
            chains["the numbered events" if event.sequence_id else f"the events of {sender}"].append(event.steps[0])
            chains[f"the steps of event {event.tag}"] = event.steps
        places = {step: place for place, step in enumerate(it.steps)}
        for name, chain in chains.items():
            found = [places[step] for step in chain if step in places]
            if found != sorted(found):
                yield f"reordered: {name} in {id}"


def _own_rows(plan, evidence):
    joined = [event.tag for calls in plan.calls for call in calls if call.in_transaction for event in call.events]
    yield from _once_each("the application's row for event", joined, evidence.own_rows)


def _keys(plan, evidence):
    distinct = set(evidence.effects)
    for effect, count in Counter((id, name) for id, name, _ in distinct).items():
        if count > 1:
            yield f"doubled: effect {effect} ran under {count} keys"
    for key, count in Counter(key for _, _, key in distinct).items():
        if count > 1:
            yield f"shared: {count} effects ran under the key {key}"


def _effects(plan, evidence):
    first_starts = defaultdict(dict)
    for id, name, _ in evidence.effects:
        first_starts[id].setdefault(name)
    for id, it in evidence.instances.items():
        expected = list(AUDIT_EFFECTS) if it.parent else [f"{step}/{part}" for step in it.steps for part in PARTS]
        found = list(first_starts.pop(id, ()))
        yield from _once_each(f"{id}'s effect", expected, found)
        if found != expected and sorted(found) == sorted(expected):
            yield f"reordered: the effects of {id}"
    yield from (f"unexpected: effects ran for {id}, which does not exist" for id in first_starts)


def _journals(plan, evidence):
    for id, it in evidence.instances.items():
        if not it.replays_to_stored_state:
            yield f"journal: {id} does not replay to its stored state"
    for id, _, it in _accounts(plan, evidence):
        if [step for _, _, step in it.journal] != _as_journaled(it.steps):
            yield f"journal: the events of {id} are not those in its context"
        for end, steps in it.replays.items():
            if steps != it.steps[: sum(version <= end for version, _, _ in it.journal)]:
                yield f"journal: {id} does not replay to version {end}"


def _lives(plan, evidence):
    """Each life took its own steps and no other's, and kept the events that were acknowledged in its name."""
    kept = Counter()
    for life in evidence.watched.lives:
        name = f"life {life.number} of {life.id}"
        if life.context["life"] != life.number:
            yield f"mixed up: {name} ended with the context of life {life.context['life']}"
        yield from _once_each(f"in {name}, step", [f"{step}/{life.number}" for step in STEPS], life.context["steps"])
        kept.update((life.id, life.number, tag) for tag in life.context["touches"])
    yield from (f"lost: in life {n} of {id}, touch {tag}" for id, n, tag in evidence.touches if not kept[id, n, tag])
    tags = Counter(tag for _, _, tag in kept.elements())
    yield from (f"doubled: touch {tag}" for tag, count in tags.items() if count > 1)


def _stalls(plan, evidence):
    for heart, seconds in evidence.stalls.items():
        if seconds > LONGEST_STALL:
            yield f"stalled: {heart} did not beat for {seconds:.1f} seconds in which the database took writes"
