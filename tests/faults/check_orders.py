"""Holds a round's orders and jobs against the operator's script, and against what their functions saw."""

from collections import Counter, defaultdict
from itertools import accumulate

from tests.faults.check_accounts import once_each
from tests.faults.evidence import QUERIES
from tests.faults.operations import BY, EDITED_CENTS, ENOUGH, JOBS, ORDERS, READINGS
from tests.faults.orders import HOOKS, PAYMENTS_AT_ONCE, PROGRESS, REFUSAL, RETRY_AFTER_SECONDS, STEPS

_AUDITED = {"paused": ["pause", "edit", "resume"], "doomed": ["skip"], "cancelled": ["cancel"], "erased": ["erase"]}
_TAKEN = ("applied", "waiting", "duplicate")


def violations(evidence):
    checks = (_instances, _refusals, _keys, _readings, _index, _retry_after, _steps, _streams, _audits, _concurrency)
    return [violation for check in checks for violation in check(evidence)]


def turns(evidence):
    """Whether each of the two jobs that should not wait for the flood first started before its end."""
    starts = list(dict.fromkeys(id.partition("-")[2] for id, what, _ in evidence.sightings if what == "served"))
    flood = [place for place, kind in enumerate(starts) if kind.startswith("flood")]
    # The first of the flood may have started at once.
    limits = {"urgent": flood[1], "small": flood[-1]} if len(flood) > 1 else {}
    return {
        kind: "ahead" if starts.index(kind) < limit else "behind" for kind, limit in limits.items() if kind in starts
    }


def _completed(evidence):
    script = evidence.script
    return [(kind, script.id(kind), evidence.typed[kind]) for kind in script.completed if kind in evidence.typed]


def _seen(evidence, id, what):
    return [value for each, name, value in evidence.sightings if (each, name) == (id, what)]


def _instances(evidence):
    script = evidence.script
    expected = [script.id(kind) for kind in (*ORDERS, *JOBS) if kind != "erased"]
    yield from once_each("instance", expected, map(script.id, evidence.typed))
    for kind, it in evidence.typed.items():
        if it.unfinished or it.status != ("stopped" if kind == "cancelled" else "done"):
            yield f"stuck: {script.id(kind)} is {it.unfinished or it.status}"
        yield from (f"journal: {script.id(kind)}: {problem}" for problem in it.problems)


def _refusals(evidence):
    for kind, id, it in _completed(evidence):
        if (outcome := evidence.outcomes["overreach"][kind]) != f"refused:guard:{REFUSAL}":
            yield f"unexpected: an approval of {id} that its guard refuses was {outcome}"
        if (outcome := evidence.outcomes["approve"][kind]) not in ("applied", "duplicate"):
            yield f"unexpected: a strict approval of {id} was {outcome}"
        journaled = [
            item.data.event["limit"] for item in it.stream if item.kind == "change" and "limit" in item.data.event
        ]
        if not it.context["approvals"] == journaled == [ENOUGH]:
            yield f"unexpected: {id} has the approvals {it.context['approvals']}, and its journal {journaled}"


def _keys(evidence):
    script = evidence.script
    for _, id, it in _completed(evidence):
        yield from once_each(f"{id}'s event by key", HOOKS, it.context["hooks"])
        if sorted(it.context["hooks"]) == sorted(HOOKS) and it.context["hooks"] != list(HOOKS):
            yield f"reordered: the events by key of {id}"
    if (outcome := evidence.outcomes["overreach"]["rival"]) != f"taken-by:{script.id('paused')}":
        yield f"shared: a second order that wanted the key of {script.id('paused')} was {outcome}"
    # A call that is repeated after its event has become a dead letter holds it again.
    letter, tries = f"{script.id('nobody')}/early", _seen(evidence, script.id("script"), "tried").count("hold")
    letters = evidence.letters if len(evidence.letters) > tries else set(evidence.letters)
    yield from once_each("the dead letter of", [letter], letters)


def _readings(evidence):
    """A reading is stale only if a fault split its call, and the ending checks that few were."""
    for kind, id, it in _completed(evidence):
        taken = [number for number in range(READINGS) if evidence.outcomes["finish"][f"{number}/{kind}"] in _TAKEN]
        readings, order = it.context["readings"], evidence.script.orders[kind]
        yield from once_each(f"{id}'s reading", taken, readings)
        if readings != sorted(readings):
            yield f"reordered: the readings of {id}"
        if it.context["document"] != order.document + "".join(f"/{number}" for number in readings):
            yield f"damaged: the document of {id}"
        if it.context["cents"] != (EDITED_CENTS if kind == "paused" else order.cents) + len(readings):
            yield f"damaged: {id} has {it.context['cents']} cents"


def _index(evidence):
    orders = {evidence.script.id(kind): it.context for kind, it in evidence.typed.items() if kind in ORDERS}
    in_order = sorted(orders, key=lambda id: orders[id]["cents"])
    for name, (_, matches) in QUERIES.items():
        if (expected := [id for id in in_order if matches(orders[id])]) != evidence.found[name]:
            yield f"index: the orders {name} are {expected}, but it gives {evidence.found[name]}"
    if evidence.counted != len(orders):
        yield f"index: it counts {evidence.counted} of the {len(orders)} orders of round {evidence.round.number}"


def _retry_after(evidence):
    """An attempt that began earlier had taken over from a frozen worker. The database's clock counts milliseconds."""
    id = evidence.script.id("throttled")
    for put_off in map(float, _seen(evidence, id, "put-off")):
        for quoted in map(float, _seen(evidence, id, "quoted")):
            if 0 < quoted - put_off < RETRY_AFTER_SECONDS - 0.002:
                yield f"early: {id} was tried again {quoted - put_off:.3f} seconds after its retry_after"


def _steps(evidence):
    keys = Counter()
    for _, id, it in _completed(evidence):
        for name in STEPS if it.context["payment"] else ():
            if set(_seen(evidence, id, f"token-of-{name}")) != {it.context["payment"]["tokens"][name]}:
                yield f"doubled: the step {name} of {id} gave another result after it was stored"
            if len(own := set(_seen(evidence, id, f"key-of-{name}"))) != 1:
                yield f"doubled: the step {name} of {id} ran under {len(own)} keys"
            keys.update(own)
    yield from (f"shared: {count} steps ran under the key {key}" for key, count in keys.items() if count > 1)


def _streams(evidence):
    """A crash may lose the end of an attempt's progress, but not of the attempt that finished."""
    for _, id, it in _completed(evidence):
        if [item.data.version for item in it.stream if item.kind == "change"] != list(range(1, it.version + 1)):
            yield f"stream: the changes of {id} are not its versions in order"
        attempts = [[]]
        for item in it.stream:
            if item.kind == "progress":
                attempts += [[]] if item.number == 1 else []
                attempts[-1].append((item.number, item.data))
        whole = list(enumerate(PROGRESS, 1))
        if attempts[-1] != whole or any(each != whole[: len(each)] for each in attempts):
            yield f"stream: the progress of {id} is {attempts[1:]}"


def _audits(evidence):
    for kind, entries in evidence.audits.items():
        found = [(entry.action, entry.by) for entry in reversed(entries)]
        if found != [(action, BY) for action in _AUDITED.get(kind, ())]:
            yield f"audit: {evidence.script.id(kind)} has {found}"
    if (outcome := evidence.outcomes["finish"]["hook/paused"]) not in ("waiting", "duplicate"):
        yield f"unexpected: an event for {evidence.script.id('paused')} was {outcome} during its pause"


def _concurrency(evidence):
    changes = defaultdict(list)
    for name, customer, began, ended in evidence.earlier_attempts + evidence.attempts:
        limits = (
            [("jobs", 1)] if name == "service" else [("payments", PAYMENTS_AT_ONCE), (f"payments of {customer}", 1)]
        )
        for limit in limits:
            changes[limit] += [(began, 1), (ended, -1)]
    for (name, limit), moments in changes.items():
        if (most := max(accumulate(change for _, change in sorted(moments)))) > limit:
            yield f"over the limit: {most} {name} ran at once, by round {evidence.round.number}"
