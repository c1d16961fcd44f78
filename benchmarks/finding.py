"""Finding instances among many: by indexed fields, and by a correlation key."""

import random
import statistics

import perdure
from benchmarks.measure import check, timed
from benchmarks.scale import send_all

# The size of a team stays the same, so the query is as selective as an inbox at any number of instances.
TEAM = 100
PAGE = 20
CLAIM = {
    "id": "claim",
    "index": {"team": "context.team", "cents": "context.cents"},
    "correlation_keys": {"ref": "context.ref"},
    "initial": "new",
    "on": {"NOTE": {"context": {"notes": {"@expr": "get(context, 'notes', 0) + 1"}}}},
    "states": {"new": {"on": {"SUBMIT": "waiting", "KEEP": "draft"}}, "waiting": {}, "draft": {}},
}


def _engine(url):
    return perdure.Engine(url, [perdure.load(CLAIM)])


def populate(url, instances):
    """Half of each team's claims wait, and a team's claims are spread over the whole table."""
    dice, teams = random.Random(1), instances // TEAM

    def claim(n):
        fields = {"team": f"team-{n % teams}", "cents": dice.randrange(1, 10**6), "ref": f"R-{n}"}
        return perdure.Message(f"c-{n}", "SUBMIT" if n // teams % 2 else "KEEP", start="claim", input=fields)

    with _engine(url) as engine:
        send_all(engine, map(claim, range(instances)))
        engine.work(until_idle=True)
    return {}


def find(url, instances, samples):
    """The median milliseconds for one team's inbox again and again, for a random team's, and for an event by key."""
    dice = random.Random()  # unseeded, or later rounds would find their rows in the cache
    with _engine(url) as engine:

        def inbox(team=0):
            where = {"team": f"team-{team}", "cents__gte": 1}
            page = engine.list(chart="claim", state="waiting", where=where, order_by="-cents", limit=PAGE)
            cents = [each.context["cents"] for each in page if each.context["team"] == where["team"]]
            check((len(cents), cents), (PAGE, sorted(cents, reverse=True)), "the inbox")

        def any_inbox():
            inbox(dice.randrange(instances // TEAM))

        def send():
            ref = f"R-{dice.randrange(instances)}"
            receipt = engine.send(perdure.Key("claim", "ref", ref), "NOTE", event_id=str(dice.random()))
            check((receipt.outcome, receipt.snapshot.context["ref"]), ("applied", ref), "the receipt")

        calls = (inbox, any_inbox, send)
        return {call.__name__: statistics.median(timed(call) for _ in range(samples)) * 1e3 for call in calls}
