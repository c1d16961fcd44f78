"""What a proof explores, and what it says."""

import asyncio
import tracemalloc
from datetime import timedelta

import pytest
from pydantic import BaseModel

import perdure
from perdure.analysis import Coverage, prove
from tests.proof.bugs import expr, send

END = {"type": "final"}


def chart(id="m", /, context=None, **states):
    return {"id": id, "initial": next(iter(states)), "context": context or {}, "states": states}


def regions(**regions):
    return {
        "type": "parallel",
        "states": {name: {"initial": next(iter(it)), "states": it} for name, it in regions.items()},
    }


def reached(machine, read=lambda world: world.snapshot.state, **options):
    found = set()
    proof = prove(machine, always=[lambda world: found.add(read(world))], **options)
    assert proof, proof
    return found


@pytest.mark.parametrize(("window", "is_possible"), [("5s", False), ("5001ms", True)])
def test_timers_fire_in_just_the_orders_that_their_delays_allow(window, is_possible):
    """An event within the window starts 5 s. The other timer has 10 s, and wins a tie since it was set first."""
    short = {
        "open": {"on": {"GO": "running"}, "after": {window: "over"}},
        "running": {"after": {"5s": "over"}},
        "over": {},
    }
    machine = perdure.load(
        {"id": "m", **regions(long={"running": {"after": {"10s": "over"}}, "over": {}}, short=short)}
    )
    proof = prove(machine, always=["state != 'long.over,short.running'"])
    assert proof.verdict == ("fails" if is_possible else "holds")
    if is_possible:
        assert list(map(str, proof.path.steps)) == ["advance 5000ms", "GO", "advance 5000ms"]
        assert proof.path.replay().snapshot.state == "long.over,short.running"


def test_a_guard_that_reads_the_clock_is_tried_early_and_late():
    late = {"target": "late", "guard": expr("now > context.since + duration('1 day')")}
    machine = perdure.load(chart(context={"since": expr("now")}, a={"on": {"GO": [late, "soon"]}}, late=END, soon=END))
    assert reached(machine) == {"a", "late", "soon"}
    assert prove(machine, always=["state != 'late'"]).path.replay().snapshot.state == "late"


def test_a_deadline_keeps_its_time_whenever_it_is_set():
    states = chart(a={"on": {"GO": "b"}, "after": {"2s": "c"}}, b={"after": {"due": "c", "9s": "d"}}, c=END, d=END)
    assert reached(perdure.load({**states, "delays": {"due": {"at": 10_000}}})) == {"a", "b", "c", "d"}
    assert reached(perdure.load({**states, "delays": {"due": {"at": 8_000}}})) == {"a", "b", "c"}


def test_unbound_guards_go_both_ways_and_a_story_says_which():
    go = [{"target": "b", "guard": "one"}, {"target": "c", "guard": {"type": "two", "params": {"n": 2}}}, "d"]
    machine = perdure.load(chart(a={"on": {"GO": go}}, b=END, c=END, d=END))
    assert reached(machine) == {"a", "b", "c", "d"}
    proof = prove(machine, always=["state != 'c'"])
    assert proof.story == ["GO comes (one is false; two(2) is true; m has ended in c)"]
    assert proof.path.replay().snapshot.state == "c"


def test_no_action_or_actor_is_called_and_nothing_counts_as_tested():
    functions = {"boom": lambda: pytest.fail("it was called")}
    states = chart(a={"entry": "boom", "invoke": {"src": "boom", "onDone": "b"}}, b=END)
    machine = perdure.load(states, actions=functions, actors=functions)
    with Coverage(machine) as coverage:
        assert reached(machine, lambda world: tuple(world.calls)) == {(), ("boom",), ("boom", "boom")}
        assert prove(machine, always=["state != 'b'"]).verdict == "fails"
    assert coverage.missed


@pytest.mark.parametrize(
    ("options", "orders"),
    [
        ({}, {("undo",), ("work", "undo")}),
        ({"retry": {"timeout": "1s"}}, {("undo",), ("work", "undo"), ("undo", "work")}),
        ({"retry": {"timeout": "1s"}, "settle": True}, {("undo",), ("work", "undo")}),
    ],
)
def test_only_an_attempt_that_timed_out_without_settle_can_take_effect_after_its_failure(options, orders):
    work = {"src": "work", "onDone": "b", "onError": "b", **options}
    found = reached(perdure.load(chart(a={"invoke": work}, b={**END, "entry": "undo"})), lambda it: tuple(it.calls))
    assert {each for each in found if "undo" in each} == orders


def test_the_messages_of_two_children_come_in_either_order_and_those_of_one_keep_theirs():
    hello = [send("parent", {"type": "HI", "n": expr(f"input + {each!r}")}) for each in "12"]
    child = perdure.load(chart("child", a={"entry": hello, "always": "b"}, b=END))
    work = {"invoke": {"src": "child", "each": ["a", "b"], "onDone": "b"}}
    work["on"] = {"HI": {"context": {"seen": expr("context.seen + event.n")}}}
    machine = perdure.load(chart(context={"seen": ""}, a=work, b=END), actors={"child": child})
    endings = reached(machine, lambda world: world.snapshot.status == "done" and world.snapshot.context["seen"])
    assert endings - {False} == {"a1a2b1b2", "a1b1a2b2", "a1b1b2a2", "b1b2a1a2", "b1a1b2a2", "b1a1a2b2"}


def test_events_come_to_children_too_but_not_those_that_a_relative_sends():
    child = perdure.load(chart("child", a={"on": {"PASSED": "b", "SIGNED": "c"}}, b=END, c=END))
    work = {"invoke": {"id": "it", "src": "child", "onDone": "b"}, "on": {"PASS": {"actions": send("it", "PASSED")}}}
    machine = perdure.load(chart(a=work, b=END), actors={"child": child})

    def states(**options):
        return reached(machine, lambda world: "it" in world.children and world.children["it"].state, **options) - {
            False
        }

    assert (states(), states(exclude=["PASS"])) == ({"a", "b", "c"}, {"a", "c"})
    assert (
        "an event or effect is not repeated while 2 like it are still deferred or queued" in prove(machine).assumptions
    )


def test_a_child_that_only_a_cancel_can_stop_is_waited_for_in_vain():
    child = perdure.load(chart("child", a={"on": {"GO": "b"}}, b=END))
    work = {"invoke": {"id": "it", "src": "child", "onDone": "b"}, "on": {"CANCEL": "b"}}
    machine = perdure.load(chart(a=work, b={**END, "entry": send("it", "GO")}), actors={"child": child})
    assert prove(machine).reason == "it can never end, and is waited for: m is in a; it is in a"
    work["after"] = {"1h": "b"}
    assert prove(perdure.load(chart(a=work, b={**END, "entry": send("it", "GO")}), actors={"child": child}))


def test_a_loop_of_children_timers_and_spawns_has_finitely_many_states():
    child = perdure.load(chart("child", a={"after": {"1s": "b"}}, b=END))
    again = {"target": "a", "reenter": True}
    tick = {"type": "@xstate.raise", "event": "TICK", "delay": 10}
    work = {"invoke": {"src": "child", "onDone": "b"}, "on": {"AGAIN": again}}
    rest = {"entry": [tick, {"type": "@perdure.spawn", "src": "job", "id": "job"}], "on": {"TICK": "a"}}
    rest["exit"] = {"type": "@perdure.stop", "id": "job"}
    assert prove(perdure.load(chart(a=work, b=rest), actors={"child": child}), limit=5000).verdict == "holds"


COUNT = {"context": {"n": expr("context.n + 1")}}
LOG = {"context": {"log": expr(f"context.log + [{'x' * 100!r}]")}}


@pytest.mark.parametrize(
    ("add", "options", "words"),
    [
        (COUNT, {"limit": 50}, "the limit of 50 states; context.n kept growing"),
        (COUNT, {"memory": 1}, "the limit of 1 MB; context.n kept growing"),
        (LOG, {}, "the limit on the size of one state; context.log kept growing"),
        (
            {"actions": "note"},
            {"limit": 50, "always": ["calls[:0] == []"]},
            "world.calls, with 'note', kept growing",
        ),
    ],
)
def test_a_search_that_meets_a_bound_is_incomplete_and_names_what_grew(add, options, words):
    proof = prove(perdure.load(chart(context={"n": 0, "log": []}, a={"on": {"ADD": add}})), **options)
    assert (proof.verdict, bool(proof), proof.path) == ("incomplete", False, None) and words in proof.reason


def test_a_queue_that_a_child_fills_is_named():
    child = perdure.load(
        chart("child", a={"after": {"1s": {"target": "a", "reenter": True}}, "entry": send("parent", "HI")})
    )
    machine = perdure.load(chart(a={"invoke": {"src": "child"}, "defer": "HI"}), actors={"child": child})
    assert "the queue of deferred events kept growing" in prove(machine, limit=200).reason


def test_within_bounds_a_counter_and_is_named_as_an_assumption():
    progress = []
    machine = perdure.load(chart(context={"n": 0}, a={"on": {"ADD": COUNT}}))
    proof = prove(machine, within="n < 3", progress=lambda *counts: progress.append(counts))
    assert (proof.verdict, proof.states, progress) == ("holds", 4, [(1, 2)])
    assert "a run is followed only while 'n < 3' is true" in str(proof)


def test_a_typed_chart_is_proved_with_samples_from_its_models():
    class Account(BaseModel):
        is_paid: bool = False

    class Pay(BaseModel):
        in_full: bool

    account = perdure.Chart("account", Account)
    unpaid, closed = account.state("unpaid"), account.final("closed")

    @unpaid.on(Pay, to=closed)
    def note(context: Account, event: Pay) -> None:
        context.is_paid = event.in_full

    def is_closed_only_when_paid(world):
        assert account.context(world.snapshot).is_paid or world.snapshot.state != "closed", "it is not paid"

    proof = prove(account, always=[is_closed_only_when_paid])
    assert proof.reason.startswith("is_closed_only_when_paid raises AssertionError: it is not paid")
    assert proof.story == ['Pay comes with {"in_full": false} (account has ended in closed)']


def test_users_text_stays_text_in_the_story_the_diagram_and_the_test():
    odd = 'x";\nimport os #<b>'
    machine = perdure.load({"id": odd, "initial": "a", "states": {"a": {"on": {odd: "b"}}, "b": END}})
    proof = prove(machine, always=["state != 'b'"])
    assert len(str(proof).splitlines()) == 2 and "<b>" not in proof.diagram and len(proof.diagram.splitlines()) == 6
    exec(proof.test, names := {"machine": machine})
    with pytest.raises(AssertionError):
        names["test_x_import_os_b_counterexample"]()


@pytest.mark.parametrize(
    "options",
    [
        {"events": ["GOO"]},
        {"events": "GO"},
        {"exclude": ["GOO"]},
        {"outputs": {"nobody": []}},
        {"calls": ["nobody"]},
        {"always": [3]},
        {"always": ["state ==="]},
        {"limit": 0},
        {"always": ["state != 'bb'"]},
        {"always": ["'nobody' not in calls"]},
        {"always": ["ignored != 'G0'"]},
        {"always": ["stat == 'a'"]},
        {"always": [asyncio.sleep]},
        {"within": "state == 'b'"},
        {"events": ["GO"], "exclude": ["GO"]},
    ],
)
def test_a_mistaken_option_is_refused(options):
    with pytest.raises(perdure.PerdureError):
        prove(perdure.load(chart(a={"on": {"GO": "b"}}, b=END)), **options)


def test_a_failure_that_nothing_handles_is_no_end():
    again = [{"target": "b", "guard": expr("event.output == 'redy'")}, {"target": "a", "reenter": True}]
    polling = perdure.load(chart("poll", a={"invoke": {"src": "ask", "onDone": again}}, b=END))
    parent = perdure.load(chart(a={"invoke": {"id": "it", "src": "it", "onDone": "b"}}, b=END), actors={"it": polling})
    options = {"outputs": {"ask": ["ready", ConnectionError()]}, "retry": perdure.Retry(timeout=timedelta(seconds=5))}
    assert prove(parent, **options).reason.startswith("it can never end")
    proof = prove(polling, **options)
    assert proof.reason == "no end can be reached any more: poll is in a"
    exec(proof.test, names := {"machine": polling})
    with pytest.raises(AssertionError):
        names["test_poll_counterexample"]()
    assert prove(parent, outputs={"ask": ["redy"]})


def test_storing_the_time_takes_away_no_order_of_timers():
    window = {"before": {"after": {"10h": "open"}}, "open": {"after": {"1h": "shut"}}, "shut": {}}
    hold = {"free": {"on": {"HOLD": {"target": "held", "context": {"at": expr("now")}}}}, "over": {}, "bad": {}}
    inside = {"target": "bad", "guard": {"type": "xstate.stateIn", "params": {"stateId": "#m.window.open"}}}
    hold["held"] = {"after": {"5h": [inside, "over"]}}
    proof = prove(perdure.load({"id": "m", **regions(window=window, hold=hold)}), always=["'hold.bad' not in states"])
    assert proof.verdict == "fails" and proof.path.replay().snapshot.matches("hold.bad")


def test_until_bounds_a_loop_that_stores_the_time():
    again = {"target": "a", "reenter": True, "context": {"at": expr("now")}}
    machine = perdure.load(chart(a={"after": {"1 day": again}}))
    assert all(part in prove(machine, limit=50).reason for part in ("context.at", "the time"))
    assert "a run is followed only for 10 days" in prove(machine, until="10 days").assumptions


def test_an_invariant_that_gives_none_as_well_as_true_is_refused():
    machine = perdure.load(chart(context={"receipt": None}, a={"on": {"GO": "b"}}, b=END))
    with pytest.raises(perdure.UsageError, match="give True or False"):
        prove(machine, always=[lambda world: world.snapshot.matches("a") or world.snapshot.context["receipt"]])


def test_an_unbound_guard_may_change_its_answer_with_the_data():
    check = {"always": [{"target": "done", "guard": "valid"}, {"target": "again", **COUNT}]}
    again = {"always": [{"target": "fixed", "guard": "valid"}, "done"]}
    assert "fixed" in reached(perdure.load(chart(context={"n": 0}, check=check, again=again, done=END, fixed=END)))
    loop = {"always": [{"target": "a", "guard": "more", "reenter": True, **COUNT}, "b"]}
    machine = perdure.load(chart(context={"n": 0}, a=loop, b=END))
    assert reached(machine, lambda world: world.snapshot.context["n"]) == set(range(9))


def test_an_event_that_was_queued_goes_before_a_timer_without_delay():
    machine = perdure.load(chart(a={"on": {"GO": "b"}}, b={"after": {0: "c"}, "on": {"OK": "d"}}, c=END, d=END))
    assert prove(machine, always=["state != 'd'"]).path.replay().snapshot.state == "d"


def test_a_world_is_not_idle_while_an_action_waits():
    machine = perdure.load(chart(a={"on": {"GO": {"target": "b", "actions": "note"}}}, b=END))
    exec(prove(machine, always=["is_idle"]).test, names := {"machine": machine})
    with pytest.raises(AssertionError, match="'is_idle' is false"):
        names["test_m_counterexample"]()


def test_the_states_that_no_sample_leads_to_are_named():
    declined = {"target": "c", "guard": expr("event.error.type == 'Declined'")}
    machine = perdure.load(chart(a={"invoke": {"src": "charge", "onDone": "b", "onError": declined}}, b=END, c={}))
    assert str(prove(machine)).endswith("No run reached: c")


def test_the_bound_on_memory_counts_what_running_functions_hold():
    step = {"target": "a", "reenter": True, "context": {"n": expr("context.n * 3 + event.by")}}
    work = {"invoke": {"src": "work", "input": expr("input + str(context.n)")}, "on": {"GO": step}}
    machine = perdure.load(chart(context={"n": 0}, a=work))
    tracemalloc.start()
    try:
        proof = prove(machine, input="x" * 100_000, events=[{"type": "GO", "by": by} for by in range(3)], memory=10)
        assert "the limit of 10 MB" in proof.reason and tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("until", "verdict"), [(None, "fails"), ("60 days", "fails"), ("36h", "holds")])
def test_two_waits_in_a_row_end_as_soon_as_they_can(until, verdict):
    def remind(target):
        return {
            "on": {
                "GO": {"target": target, "guard": expr("now - context.at >= 86400000"), "context": {"at": expr("now")}}
            }
        }

    machine = perdure.load(chart(context={"at": 0}, due=remind("reminded"), reminded=remind("sued"), sued=END))
    proof = prove(machine, always=["state != 'sued'"], until=until)
    assert proof.verdict == verdict and prove(machine, until=until)
    assert proof or proof.path.replay().now == 2 * 86_400_000


def test_a_loop_that_an_unbound_guard_ends_comes_to_its_end():
    loop = {"always": [{"target": "b", "guard": "isLast"}, {"target": "a", "reenter": True, **COUNT}]}
    machine = perdure.load(chart(context={"n": 0}, a=loop, b=END))
    assert reached(machine, lambda world: world.snapshot.context["n"]) == set(range(9))
