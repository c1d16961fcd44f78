"""Holds a round's accounts against the plan, and against the record kept outside the database."""

from collections import Counter, defaultdict

from tests.faults.accounts import AUDIT_EFFECTS, parts_of


def violations(evidence):
    checks = (_instances, _acknowledgements, _events, _order, _own_rows, _keys, _effects, _journals)
    return [violation for check in checks for violation in check(evidence)]


def _as_journaled(steps):
    """The journal names a timer, not the event that it raises."""
    return ["timer" if step.startswith("RING/") else step for step in steps]


def once_each(what, expected, found):
    expected, found = set(expected), Counter(found)
    if found.keys() == expected and found.total() == len(expected):
        return
    yield from (f"lost: {what} {each}" for each in sorted(expected - found.keys()))
    yield from (f"doubled: {what} {each}" for each, count in found.items() if count > 1)
    yield from (f"unexpected: {what} {each}" for each in found if each not in expected)


def _accounts(evidence):
    planned = evidence.round.accounts
    return [(id, events, evidence.accounts[id]) for id, events in planned.items() if id in evidence.accounts]


def _instances(evidence):
    instances, planned = evidence.accounts, evidence.round.accounts
    audited = [event.instance for event in evidence.round.events if event.type == "AUDIT"]
    yield from once_each("account", planned, [id for id, it in instances.items() if not it.parent])
    yield from once_each("the child of", audited, [it.parent for it in instances.values() if it.parent])
    yield from (f"stuck: {id} is {it.unfinished}" for id, it in instances.items() if it.unfinished)


def _acknowledgements(evidence):
    journaled = {(event_id, version) for it in evidence.accounts.values() for version, event_id, _ in it.journal}
    seen, posts = set(), {event.tag for event in evidence.round.events if event.type == "POST"}
    for tag, outcome, version in evidence.acknowledged:
        if outcome not in ("applied", "waiting", "duplicate"):
            yield f"unexpected: event {tag} was acknowledged as {outcome}"
        elif outcome != "duplicate" and tag in seen:
            yield f"doubled: event {tag} was acknowledged, and later taken as new"
        elif outcome == "applied" and tag not in posts and (str(tag), version) not in journaled:
            yield f"lost: event {tag} was acknowledged as version {version}, which the journal does not bear out"
        seen.add(tag)
    if len(seen) < len(evidence.round.events):
        yield f"stuck: {len(evidence.round.events) - len(seen)} events were never acknowledged"


def _events(evidence):
    """Each event, timer, child's message and child's result was applied once."""
    for id, events, it in _accounts(evidence):
        yield from once_each(f"{id}'s step", [step for event in events for step in event.steps], it.steps)


def _order(evidence):
    for id, events, it in _accounts(evidence):
        chains = defaultdict(list)
        for event in sorted(events, key=lambda event: event.sequence_id or 0):
            sender = f"sender {event.sender}"
            chains["the numbered events" if event.sequence_id else f"the events of {sender}"].append(event.steps[0])
            chains[f"the steps of event {event.tag}"] = event.steps
        places = {step: place for place, step in enumerate(it.steps)}
        for name, chain in chains.items():
            found = [places[step] for step in chain if step in places]
            if found != sorted(found):
                yield f"reordered: {name} in {id}"


def _own_rows(evidence):
    calls = [call for calls in evidence.round.calls for call in calls if call.in_transaction]
    joined = [event.tag for call in calls for event in call.events]
    yield from once_each("the application's row for event", joined, evidence.own_rows)


def _keys(evidence):
    distinct = set(evidence.effects)
    for effect, count in Counter((id, name) for id, name, _ in distinct).items():
        if count > 1:
            yield f"doubled: effect {effect} ran under {count} keys"
    for key, count in Counter(key for _, _, key in distinct).items():
        if count > 1:
            yield f"shared: {count} effects ran under the key {key}"


def _effects(evidence):
    first_starts = defaultdict(dict)
    for id, name, _ in evidence.effects:
        first_starts[id].setdefault(name)
    for id, it in evidence.accounts.items():
        parts = [f"{step}/{part}" for step in it.steps for part in parts_of(step.partition("/")[0])]
        expected = list(AUDIT_EFFECTS) if it.parent else parts
        found = list(first_starts.pop(id, ()))
        yield from once_each(f"{id}'s effect", expected, found)
        if found != expected and sorted(found) == sorted(expected):
            yield f"reordered: the effects of {id}"
    yield from (f"unexpected: effects ran for {id}, which does not exist" for id in first_starts)


def _journals(evidence):
    for id, it in evidence.accounts.items():
        if not it.replays_to_stored_state:
            yield f"journal: {id} does not replay to its stored state"
    for id, _, it in _accounts(evidence):
        if [step for _, _, step in it.journal] != _as_journaled(it.steps):
            yield f"journal: the events of {id} are not those in its context"
        for end, steps in it.replays.items():
            if steps != it.steps[: sum(version <= end for version, _, _ in it.journal)]:
                yield f"journal: {id} does not replay to version {end}"
