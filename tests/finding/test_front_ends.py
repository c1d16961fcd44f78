"""Queries and keys in the command, over HTTP and in the inspector."""

import json
import logging
import re
import shlex

import pytest
from click.testing import CliRunner

import perdure
from perdure.analysis import check, draw
from perdure.cli import main
from perdure.web import create_app
from tests.finding.charts import claim, order
from tests.finding.test_state_times import stuck_orders
from tests.waiting import until, working
from tests.web.serving import problem, serving

TEAMS = {"a": "x", "b": "x", "c": "y,z", "d": None, "e": "null"}


@pytest.fixture
def engine(tmp_path, clock):
    with perdure.Engine(tmp_path / "it.db", [claim(), order()], clock=clock) as engine:
        for number, (id, team) in enumerate(TEAMS.items()):
            engine.start("claim", id, {"team": team, "amount": 8 + number, "ref": f"R/{id}"})
        yield engine


@pytest.fixture
def command(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))

    def run(line, status=0, stdin=None):
        logging.root.handlers = []
        result = CliRunner().invoke(
            main, ["--db", "sqlite:///it.db", *shlex.split(line)], stdin, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return run


@pytest.fixture
def client(engine):
    with serving(create_app(engine)) as client:
        yield client


@pytest.mark.parametrize(
    ("terms", "wanted"),
    [
        (["team=x", "amount__gte=9"], "b"),
        (["amount__lt = 10.5"], "abc"),
        (["team__in=x, null"], "abd"),
        (['team__in=["y,z"]'], "c"),
        (['team="null"'], "e"),
        (["team__isnull=false"], "abce"),
    ],
)
def test_a_condition_reads_the_same_in_both(command, client, terms, wanted):
    options = " ".join(f"--where {shlex.quote(each)}" for each in terms)
    assert [each["id"] for each in command(f"list {options} --order-by amount --json")] == list(wanted)
    found = client.get("/instances", params={"where": terms, "order_by": "amount"}).json()
    assert [each["id"] for each in found["items"]] == list(wanted)
    counts = command(f"list {options} --count --json"), client.get("/count", params={"where": terms}).json()
    assert counts == ({"count": len(wanted)},) * 2


def test_pages_keep_their_order(command, client):
    cursor = re.search(r"--after (\S+)", command("list --order-by -amount --limit 2"))[1]
    assert [each["id"] for each in command(f"list --order-by -amount --after {cursor} --json")] == list("cba")
    assert client.get("/instances", params={"order_by": "-amount", "limit": 2}).json()["next"] == cursor


def test_mistakes_are_explained(command, client):
    assert "not a condition" in command("list --where 'amount>5'", status=2)
    assert "given twice" in problem(client.get("/instances?where=team=a&where=team=b"), 422)
    assert "declare it" in problem(client.get("/count?where=size=1"), 422)
    assert "did you mean 'open'" in command("list --state opn")
    assert "did you mean 'open'" in client.get("/instances?state=opn").json()["warning"]
    assert "warning" not in client.get("/instances?state=paid").json()


def test_the_command_cancels_by_a_field_and_sends_by_a_key(command, engine):
    assert "2 instances" in command("cancel --where team=x --yes")
    assert command("send --key claim.ref R/c REVIEW --json")["snapshot"]["state"] == "review.first"
    assert command("show --key claim.ref R/c --json")["id"] == "c"
    assert "yes" in command("can --key claim.ref R/c NEXT")
    assert "no live instance" in command("send --key claim.ref R/a PAID", status=1)
    assert "held" in command("send --key claim.ref R/a REVIEW --hold 100000d")
    entry = {"key": {"chart": "claim", "name": "ref", "value": "R/a"}, "event": "NEXT", "hold": "100000d"}
    assert command("send --file - --json", stdin=json.dumps(entry))[0]["key"] == entry["key"]
    assert engine.start("claim", "f", {"ref": "R/a"}).state == "review.second"


def test_http_sends_by_a_key(client, engine, clock):
    assert client.get("/keys/claim/ref/R%2Fa").json()["id"] == "a"
    assert client.post("/keys/claim/ref/R%2Fa/events?strict=true", json="REVIEW").json()["outcome"] == "applied"
    assert "no live instance" in problem(client.post("/keys/claim/ref/new/events", json="PAID"), 404)
    held = client.post("/keys/claim/ref/new/events?hold=1h", json="PAID")
    assert (held.status_code, held.json()["outcome"]) == (202, "waiting")
    assert "has it" in problem(client.post("/instances", json={"machine": "claim", "input": {"ref": "R/a"}}), 409)
    clock.advance("1h")
    engine.work(until_idle=True)
    assert client.get("/dead-letters").json()["items"][0]["key"] == {"chart": "claim", "name": "ref", "value": "new"}
    assert "new" in client.get("/ui/dead-letters").text


def test_a_state_shows_its_own_time(command, client, engine, clock):
    stuck_orders(engine, clock)
    assert re.search(r"2030-01-01T\S+ \(.*\) in payment.waiting", command("show 0"))
    assert "4 · 21d" in client.get("/ui/charts/order").text
    assert "payment.waiting</bdi> for" in client.get("/ui/instances/0").text


def test_the_inspector_keeps_a_name_with_a_comma_whole(tmp_path):
    machine = perdure.load({"id": "commas", "initial": "a,b", "states": {"a,b": {"on": {"GO": "a"}}, "a": {}}})
    with perdure.Engine(tmp_path / "commas.db", [machine]) as engine, serving(create_app(engine)) as client:
        engine.start("commas", "one")
        page = client.get("/ui/instances/one").text
        assert "<code>a,b</code>" in page and "<bdi>a,b</bdi>" in page
        assert "No instance matches" in client.get("/ui/instances?state=a").text


def test_the_tools_know_both_keys():
    again = perdure.load(json.loads(draw(claim(index={"zip": {"value": "context.zip", "type": "text"}}), "xstate")))
    assert (again.chart.index["zip"].type, list(again.chart.correlation_keys)) == ("text", ["ref"])
    chart = {"initial": "a", "context": {"team": 1}, "index": {"team": "context.taem"}, "states": {"a": {}}}
    assert "did you mean 'team'" in str(list(map(str, check(perdure.load(chart)))))


def test_the_search_and_the_paused_are_filters_everywhere(engine, command, client):
    engine.pause("b")
    for flags, query, wanted in [
        ("--search ' R/c '", {"search": " R/c "}, ["c"]),
        ("--search X", {"search": "X"}, ["b", "a"]),
        ("--search X --paused", {"search": "X", "paused": True}, ["b"]),
    ]:
        assert [each["id"] for each in command(f"list {flags} --json")] == wanted
        assert [each["id"] for each in client.get("/instances", params=query).json()["items"]] == wanted
        assert client.get("/count", params=query).json() == {"count": len(wanted)}
    assert "search must be text" in problem(client.get("/instances?search=+"), 422)
    assert command("cancel --search x --paused --yes --json")["passed"] == 1


def test_traffic_and_workers_are_in_the_command_and_http(engine, command, client):
    [move] = client.get("/charts/claim/traffic?within=5m").json()["moves"]
    assert (move["source"], move["count"]) == (None, len(TEAMS))
    assert command("traffic claim --json")["moves"] == [move]
    assert re.search(r"5 +- +xstate.init", command("traffic claim --within 5m"))
    assert "not a duration" in problem(client.get("/charts/claim/traffic?within=soon"), 422)
    assert "No worker is running" in command("workers")
    with working(engine):
        [worker] = until(lambda: client.get("/workers").json()["items"])
        assert command("workers --json") == [worker] and " alive " in command("workers")
