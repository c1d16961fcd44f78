"""Checks what lasts through a whole fault run, once its processes have ended."""

from collections import Counter
from dataclasses import dataclass

from tests.faults import growth
from tests.faults.application import REENCRYPTED, engine_on
from tests.faults.check_accounts import once_each
from tests.faults.checker import Findings
from tests.faults.hearts import HEARTS, longest_stalls
from tests.faults.lives import STEPS
from tests.faults.orders import PACE, PACERS, SECRET
from tests.faults.plan import LEDGERS

# In seconds. A heart may have to wait out several faults in a row, each for a lease or a lock, on a busy machine.
LONGEST_STALL = 20
LASTING = (*LEDGERS, *HEARTS, *PACERS)


@dataclass
class Ending:
    """What the checker and the supervisor saw, the logs, and what the database has under the last key alone.

    Attributes:
        outages: When no server took writes.
        series: By name, the (events, bytes) that were measured after the last deploy.
        beats: (heart, time).
        paces: The time of each call under the rate.
        touches: (id, life, tag).
        digests: By ledger and sender.
        problems: What `verify` finds.
        readable: The tables in which the secret can be read.
        first_versions: Where the journal of each instance without end begins.
        owners: By table, the instances that it has rows for after a last purge.
    """

    findings: Findings
    outages: list[tuple[float, float]]
    series: dict[str, list[tuple[int, int]]]
    beats: list[tuple[str, float]]
    paces: list[float]
    touches: list[tuple[str, int, str]]
    digests: dict[tuple[str, str], int]
    problems: dict[str, list[str]]
    readable: list[str]
    first_versions: dict[str, int]
    owners: dict[str, set[str]]

    @property
    def stalls(self):
        return longest_stalls(self.beats, self.outages, self.findings.end)


def gather(findings, outages, series, store, logs):
    beats = [(heart, float(moment)) for heart, moment in logs.beats.read()]
    paces = sorted(float(moment) for (moment,) in logs.paces.read())
    touches = [(id, int(life), tag) for id, life, tag in logs.touches.read()]
    with engine_on(store.direct_url, logs, REENCRYPTED) as engine:
        digests = {(id, sender): it for id in LEDGERS for sender, it in engine.get(id).context["digests"].items()}
        problems = engine.verify().problems
        readable = [name for name, rows in store.tables() if name != "definitions" and SECRET in str(rows)]
        first_versions = {id: engine.history(id, limit=1)[0].version for id in LASTING}
        engine.purge(0)
    owners = {
        name: {row.get("id" if name in ("instances", "held") else "instance") for row in rows} - {None}
        for name, rows in store.tables()
    }
    return Ending(findings, outages, series, beats, paces, touches, digests, problems, readable, first_versions, owners)


def violations(ending):
    checks = (_ledgers, _lives, _stalls, _rate, _turns, _window, _encryption, _retention, _growth)
    return [violation for check in checks for violation in check(ending)]


def _ledgers(ending):
    for ledger, sender in sorted(ending.digests.keys() | ending.findings.digests.keys()):
        if ending.digests.get((ledger, sender)) != ending.findings.digests.get((ledger, sender)):
            yield f"lost, doubled or reordered: the events of sender {sender} in {ledger}"


def _lives(ending):
    """Each life took its own steps and no other's, and kept the events that were acknowledged in its name."""
    kept = Counter()
    for life in ending.findings.lives:
        name = f"life {life.number} of {life.id}"
        if life.context["life"] != life.number:
            yield f"mixed up: {name} ended with the context of life {life.context['life']}"
        yield from once_each(f"in {name}, step", [f"{step}/{life.number}" for step in STEPS], life.context["steps"])
        kept.update((life.id, life.number, tag) for tag in life.context["touches"])
    yield from (f"lost: in life {n} of {id}, touch {tag}" for id, n, tag in ending.touches if not kept[id, n, tag])
    tags = Counter(tag for _, _, tag in kept.elements())
    yield from (f"doubled: touch {tag}" for tag, count in tags.items() if count > 1)


def _stalls(ending):
    for heart, seconds in ending.stalls.items():
        if seconds > LONGEST_STALL:
            yield f"stalled: {heart} did not beat for {seconds:.1f} seconds in which the database took writes"


def _rate(ending):
    """A call notes its time after the engine has let it start, so each pacer's may be noted in a later second."""
    allowed = PACE + len(PACERS)
    if not ending.paces:
        yield "stuck: no call was made under the rate"
    for first, last in zip(ending.paces, ending.paces[allowed:], strict=False):
        if last - first < 1:
            yield f"over the limit: {allowed + 1} calls in {last - first:.2f} seconds, under a rate of {PACE}/s"
            return


def _turns(ending):
    """Workers keep their own turns and pass over locked rows, so one round proves nothing, but most rounds do."""
    for name, places in ending.findings.turns.items():
        if places["behind"] > places["ahead"]:
            yield f"unfair: the {name} job was behind the flood in {places['behind']} of {places.total()} rounds"


def _window(ending):
    """With no reorder window, four readings or more of every round would be stale."""
    if (stale := ending.findings.counts["stale"]) > 2 * ending.findings.counts["rounds"]:
        yield f"lost: {stale} readings were stale, which the reorder window should have put in order"


def _encryption(ending):
    yield from (f"damaged: {id} under the last key: {problems}" for id, problems in ending.problems.items())
    yield from (f"readable: the table {name} has data that is not encrypted" for name in ending.readable)


def _retention(ending):
    for table, owners in ending.owners.items():
        if left := sorted(owners.difference(LASTING)):
            yield f"left over: the table {table} has rows of {len(left)} deleted instances, such as {left[0]!r}"
    yield from (f"lost: {id} was purged" for id in LASTING if id not in ending.owners["instances"])
    yield from (f"left over: the journal of {id} was never trimmed" for id in LEDGERS if ending.first_versions[id] == 1)


def _growth(ending):
    for name, samples in ending.series.items():
        if growth.verdict(name, samples) == growth.GROWS:
            yield f"growing: {name}"
