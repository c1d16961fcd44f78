"""Every parameter of the public calls is given values of many types. What is not taken must be a `PerdureError`."""

import inspect
import io
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import pytest

import perdure
from perdure import analysis
from perdure.durable import create_durable
from perdure.hosts import inngest, rivet
from perdure.sources import Consumer, Publisher
from perdure.testing import Simulator, VirtualClock
from perdure.web import create_app

WRONG = [object(), 1.5, 7, True, None, "x", b"x", ["x"], [object()], {"x": object()}, {7: 7}, Decimal(1), Exception]
STATES = {"open": {"on": {"GO": "open"}, "invoke": {"id": "wait", "src": "wait"}}}


@dataclass
class Context:
    count: int = 0


def machine():
    return perdure.load({"id": "m", "initial": "open", "states": STATES}, actors={"wait": lambda: None})


def raw_errors(make_call, fitting):
    """Try each wrong value in each parameter, with `fitting` values in the others."""
    make_call()(**fitting)
    parameters = inspect.signature(make_call()).parameters.values()
    named = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    found = []
    for name in named | {*fitting}:
        for value in WRONG:
            try:
                with suppress(perdure.PerdureError):
                    make_call()(**{**fitting, name: value})
            except Exception as error:
                found.append(f"{name}={value!r}: {error!r}")
    return found


FILTERS = {"chart": "m", "state": "gone", "status": None, "older_than": None, "parent": None, "id_prefix": None}
FILTERS |= {"where": None, "search": None}
ENGINE_CALLS = {
    "can": {"id": "a", "event": "GO"},
    "cancel": {"id": "done"},
    "cancel_many": FILTERS,
    "count": FILTERS,
    "audit": {},
    "dead_letters": {},
    "edit": {"id": "a", "fields": {"x": 1}, "reason": "test"},
    "enqueue": {"id": "b", "event": "GO", "source": None, "timestamp": None, "start": None, "input": None},
    "export_to": {"file": io.StringIO()},
    "fork": {"source": "b"},
    "get": {"id": "a"},
    "history": {"id": "a"},
    "limits": {},
    "list": {},
    "migrate": {"chart": "m"},
    "pause": {"id": "b"},
    "purge": {"older_than": "1000 days"},
    "rebuild": {"id": "done"},
    "resume": {"id": "b"},
    "retry_many": FILTERS,
    "rollback": {"id": "a", "to": 1, "restart_actors": True},
    "schedule": {"name": "s", "cron": "@daily", "start": "m"},
    "schedules": {},
    "send": {"id": "a", "event": "GO"},
    "send_later": {"id": "a", "event": "GO", "after": "1h"},
    "send_many": {"messages": [("a", "GO")]},
    "snapshot_at": {"id": "a", "version": 1},
    "start": {"chart": "m"},
    "stop": {},
    "stream": {"id": "a"},
    "traffic": {"chart": "m"},
    "trim": {"keep": 100},
    "unschedule": {"name": "s"},
    "verify": {"id": "done"},
    "workers": {},
}
# These raise even for arguments of the right types, as the instances stand.
REFUSED_ENGINE_CALLS = {
    "erase": {"id": "nobody", "vacuum": False},
    "import_from": {"file": []},
    "reencrypt": {},
    "result": {"id": "done", "timeout": 0},
    "retry": {"id": "a"},
    "retry_dead_letter": {"id": "x"},
    "skip": {"id": "a"},
    "skip_dead_letter": {"id": "x"},
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [*ENGINE_CALLS, *REFUSED_ENGINE_CALLS])
def test_the_engine(name):
    with perdure.Engine("sqlite:///:memory:", [machine()]) as engine:
        for id in ("a", "b", "done"):
            engine.start("m", id)
        engine.send("a", "GO")
        engine.cancel("done")
        engine.work(until_idle=True)
        method = getattr(engine, name)
        call = method if name in ENGINE_CALLS else _refused(method)
        assert raw_errors(lambda: call, (ENGINE_CALLS | REFUSED_ENGINE_CALLS)[name]) == []


def _refused(call):
    def refused(**arguments):
        with suppress(perdure.PerdureError):
            call(**arguments)

    refused.__signature__ = inspect.signature(call)
    return refused


def test_every_call_of_the_engine_is_tried():
    calls = {name for name, _ in inspect.getmembers(perdure.Engine, inspect.isfunction) if not name.startswith("_")}
    assert calls - {"close", "work"} == {*ENGINE_CALLS, *REFUSED_ENGINE_CALLS}


def used(make, use):
    """A call that also uses what it makes, since a value may only be kept at first."""

    def call(**arguments):
        use(make(**arguments))

    call.__signature__ = inspect.signature(make)
    return lambda: call


def run(engine):
    with closing(engine):
        engine.send(engine.start("m").id, "GO")


def field_of_a_message(**fields):
    with perdure.Engine("sqlite:///:memory:", [machine()]) as engine:
        engine.send_many([perdure.Message(**fields)])


def simulator():
    return Simulator(machine(), run_actors=False)


def migrate(migration):
    migration.apply(simulator().snapshot, machine())


async def nothing(*arguments): ...


SNAPSHOT = simulator().snapshot
RIVET = {"url": "http://127.0.0.1:1", "machines": [machine()], "token": "t" * 20}
CALLS = {
    "Engine": (used(perdure.Engine, run), {"url": "sqlite:///:memory:", "machines": [machine()]}),
    "Message": (
        lambda: field_of_a_message,
        dict.fromkeys(inspect.signature(perdure.Message).parameters) | {"instance_id": "a", "event": "GO"},
    ),
    "Limit": (lambda: perdure.Limit, {"concurrency": 1}),
    "Retry": (lambda: perdure.Retry, {}),
    "Migration": (used(perdure.Migration, migrate), {}),
    "Migration.apply": (lambda: perdure.Migration().apply, {"snapshot": SNAPSHOT, "machine": machine()}),
    "Migration.adapt": (lambda: perdure.Migration().adapt, {"event": "GO"}),
    "load": (lambda: perdure.load, {"chart": {"initial": "open", "states": STATES}}),
    "provide": (lambda: machine().provide, {}),
    "initial_transition": (lambda: machine().initial_transition, {}),
    "transition": (lambda: machine().transition, {"snapshot": SNAPSHOT, "event": "GO"}),
    "restore": (lambda: machine().restore, {"saved": SNAPSHOT.to_json()}),
    "restore_effect": (lambda: machine().restore_effect, {"saved": machine().initial_transition()[1][0].to_json()}),
    "matches": (lambda: SNAPSHOT.matches, {"state": "open"}),
    "Simulator": (lambda: Simulator, {"machine": machine()}),
    "Simulator.send": (lambda: simulator().send, {"event": "GO"}),
    "Simulator.can": (lambda: simulator().can, {"event": "GO"}),
    "Simulator.advance": (lambda: simulator().advance, {"duration": "1s"}),
    "Simulator.resolve": (lambda: simulator().resolve, {"invoke_id": "wait"}),
    "Simulator.reject": (lambda: simulator().reject, {"invoke_id": "wait", "exception": ValueError()}),
    "VirtualClock": (lambda: VirtualClock, {}),
    "VirtualClock.advance": (lambda: VirtualClock().advance, {"duration": "1s"}),
    "check": (lambda: analysis.check, {"machine": machine()}),
    "draw": (lambda: analysis.draw, {"machine": machine(), "format": "dot"}),
    "Coverage": (lambda: analysis.Coverage, {"machine": machine()}),
    "shortest_paths": (lambda: analysis.shortest_paths, {"machine": machine()}),
    "random_paths": (lambda: analysis.random_paths, {"machine": machine()}),
    "create_durable": (
        lambda: create_durable,
        {"machine": machine(), "execute_action": nothing, "wait_for_event": nothing},
    ),
    "Publisher": (lambda: Publisher, {"url": "kafka://127.0.0.1:1/topic"}),
    "inngest.message": (lambda: inngest.message, {"name": "n", "event": "GO", "to": "a"}),
    "rivet.Client": (lambda: rivet.Client, RIVET),
    "rivet.create_adapter": (lambda: rivet.create_adapter, {"machines": [machine()]}),
    "rivet.create_app": (lambda: rivet.create_app, {"machines": [machine()], "token": RIVET["token"]}),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls(name):
    assert raw_errors(*CALLS[name]) == []


@pytest.mark.parametrize(
    "call", [create_app, partial(Consumer, url="kafka://127.0.0.1:1/topic")], ids=["app", "consumer"]
)
def test_calls_that_take_an_engine(call):
    with perdure.Engine("sqlite:///:memory:", [machine()]) as engine:
        assert raw_errors(lambda: call, {"engine": engine}) == []


def declaring(pick):
    """A call on a part of a new typed chart, which is then compiled."""

    def make_call():
        chart = perdure.Chart("typed", Context)
        method = pick(chart, chart.state("open"))

        def call(**arguments):
            bound = inspect.signature(method).parameters
            leading = [arguments.pop(name) for name, it in bound.items() if it.kind is it.POSITIONAL_ONLY]
            method(*leading, **arguments)
            Simulator(chart, run_actors=False)

        call.__signature__ = inspect.signature(method)
        return call

    return make_call


def work(context): ...


STATE = {"name": "other", "tags": (), "description": None, "id": None, "meta": {}}
TRANSITION = {"reenter": False, "description": None, "meta": {}}
ACTOR = {"retry": 1, "timeout": "1s", "settle": False, "id": "actor", "description": None}
DECLARATIONS = {
    "state": (lambda chart, open: chart.state, STATE),
    "final": (lambda chart, open: chart.final, STATE),
    "history": (lambda chart, open: chart.history, {"name": "back"}),
    "output": (lambda chart, open: chart.output, {"function": work}),
    "on": (lambda chart, open: open.on, {"event": "GO", **TRANSITION}),
    "after": (lambda chart, open: open.after, {"delay": "1h"}),
    "at": (lambda chart, open: open.at, {"deadline": work}),
    "error": (lambda chart, open: open.error, {}),
    "on_spawned": (lambda chart, open: open.on_spawned, {}),
    "invoke": (lambda chart, open: open.invoke, {"function": work, **ACTOR}),
    "invoke_each": (
        lambda chart, open: lambda items, concurrency: open.invoke_each(items, concurrency=concurrency)(work),
        {"items": lambda context: [], "concurrency": 1},
    ),
    "invoke_child": (lambda chart, open: open.invoke_child, {"chart": machine(), **ACTOR}),
    "invoke_children": (lambda chart, open: open.invoke_children, {"chart": machine(), "each": lambda context: []}),
    "timed_out": (lambda chart, open: open.invoke(work).timed_out, {"after": "1h"}),
    "defer": (lambda chart, open: lambda event: open.defer(event), {"event": "GO"}),
    "update": (lambda chart, open: open.on("GO").update, {"function": work}),
    "action": (lambda chart, open: open.on("GO").action, {"function": work, "retry": 1, "timeout": "1s"}),
    "raise_event": (lambda chart, open: open.on("GO").raise_event, {"event": "ON"}),
    "send": (lambda chart, open: open.on("GO").send, {"instance": "other", "event": "ON"}),
    "send_child": (lambda chart, open: open.on("GO").send_child, {"child": "other", "event": "ON"}),
    "emit": (lambda chart, open: open.on("GO").emit, {"event": "ON"}),
    "log": (lambda chart, open: open.on("GO").log, {"message": "hello"}),
    "cancel": (lambda chart, open: open.on("GO").cancel, {"id": "timer"}),
    "spawn": (lambda chart, open: open.on("GO").spawn, {"actor": machine()}),
    "stop": (lambda chart, open: open.on("GO").stop, {"id": "child"}),
    "context": (lambda chart, open: chart.context, {"of": SNAPSHOT}),
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_declarations(name):
    pick, fitting = DECLARATIONS[name]
    assert raw_errors(declaring(pick), fitting) == []


def test_a_typed_chart():
    make_call = used(perdure.Chart, lambda chart: (chart.initial(to=chart.state("open")), Simulator(chart)))
    assert raw_errors(make_call, {"id": "typed", "context": Context}) == []


def test_the_error_names_the_argument_and_is_a_type_error_too():
    with pytest.raises(
        perdure.UsageError, match=r"Engine\(\): retry: expected a Retry or None, not a number"
    ) as caught:
        perdure.Engine("sqlite:///:memory:", retry=3)
    assert isinstance(caught.value, TypeError)
