"""The inspector's pages, served over loopback from a database that `finding.populate` has filled."""

import random
import statistics
import time

import perdure
from benchmarks.finding import CLAIM, TEAM
from benchmarks.measure import check

TROUBLES = 200
LEFT_OUT = 'id="left-out"'


def _fail():
    raise ConnectionError("the bank is away")


def _engine(url):
    payout = {"id": "payout", "initial": "paying", "states": {"paying": {"invoke": {"src": "pay"}}}}
    machines = [perdure.load(CLAIM), perdure.load(payout, actors={"pay": _fail})]
    return perdure.Engine(url, machines, retry=perdure.Retry(max_retries=0), limits={"pay": 10})


def add_troubles(url):
    """Incidents, paused claims, dead letters and schedules, so that no page is empty."""
    with _engine(url) as engine:
        for n in range(TROUBLES):
            engine.start("payout", f"payout-{n}")
            engine.pause(f"c-{n}")
            engine.send_later(f"nobody-{n}", "NOTE", after=0)
            engine.send_later(f"c-{n}", "NOTE", after="30 days")
        engine.work(until_idle=True)
    return {}


def _requests(instances):
    """By name, a page's address and what it has to show. The claims are random, so that few rows are in the cache."""
    n = random.randrange(instances // 2, instances)
    claim, team, search = f">c-{n}<", f"team-{n % (instances // TEAM)}", "/ui/instances?search="
    return {
        "the charts": ("/", ">claim<"),
        "a chart": ("/ui/charts/claim", "Moves in the last"),
        "the list": ("/ui/instances", "in all"),
        "the list of a state, oldest first": ("/ui/instances?chart=claim&state=waiting&order_by=entered_at", ">c-"),
        "the list of a state, by a field": ("/ui/instances?chart=claim&state=waiting&order_by=-cents", ">c-"),
        "the list of one team": (f"/ui/instances?where=team={team}", f"{TEAM} found"),
        "the list of a wide range": ("/ui/instances?state=waiting&where=cents__gte=500000", ">c-"),
        "the list of a range that 1% match": ("/ui/instances?where=cents__gte=990000", " found"),
        "the list of two ranges that few match": (
            "/ui/instances?where=cents__gte=980000&where=team__gte=team-98",
            " found",
        ),
        "the list of incidents": ("/ui/instances?incident=true", f"{TROUBLES} found"),
        "the list of the paused": ("/ui/instances?paused=true", f"{TROUBLES} found"),
        "a search for a whole id": (f"{search}+C-{n}+", claim),
        "a search for a key": (f"{search}R-{n}", claim),
        "a search for a field's value": (f"{search}{team}", f">{team}<"),
        "a search for part of an id": (f"{search}-{n}", claim, LEFT_OUT),
        "a search that most ids match": (f"{search}c-", ">c-"),
        "a search of every id, on request": (f"{search}-{n}&thorough=true", claim),
        "an instance": (f"/ui/instances/c-{n}", claim),
        "the incidents": ("/ui/incidents", "ConnectionError"),
        "the dead letters": ("/ui/dead-letters", "nobody-"),
        "the workers": ("/ui/workers", "10 at a time"),
        "the schedules": ("/ui/schedules", "Next page"),
    }


def pages(url, instances, samples):
    """For each page the median milliseconds, and whether it said that it left something out."""
    from perdure.web import create_app
    from tests.web.serving import serving

    times, is_partial = {}, {}
    with _engine(url) as engine, serving(create_app(engine)) as client:
        # However long ago the database was filled, the chart's page then has more moves to count than it will read.
        engine.send_many(perdure.Message(f"new-{time.time_ns()}-{n}", "SUBMIT", start="claim") for n in range(600))
        for _ in range(samples):
            for name, (address, *expected) in _requests(instances).items():
                start = time.perf_counter()
                response = client.get(address)
                times.setdefault(name, []).append((time.perf_counter() - start) * 1e3)
                check((response.status_code, any(each in response.text for each in expected)), (200, True), name)
                is_partial[name] = is_partial.get(name, False) or LEFT_OUT in response.text
    return {name: statistics.median(each) for name, each in times.items()} | {"partial": is_partial}
