"""Why an event is refused. The interpreter works that out, so the simulator shows it for every host."""

import pickle
from dataclasses import dataclass

import pytest

import perdure
from perdure import Refusal
from perdure.testing import Simulator
from tests.engine.charts import expr


def refusing(message):
    def guard(context):
        raise Refusal(message)

    return guard


GUARDS = {"yes": lambda: True, "no": lambda: False, "low": refusing("too low"), "late": refusing("too late")}


def both(*guards):
    return {"type": "xstate.and", "params": {"guards": list(guards)}}


def either(*guards):
    return {"type": "xstate.or", "params": {"guards": list(guards)}}


def negated(guard):
    return {"type": "xstate.not", "params": {"guard": guard}}


def guarded(*guards, functions=None, state=None, **keys):
    first = {"on": {"GO": [{"target": "b", "guard": each} for each in guards]}, **(state or {})}
    states = {"a": first, "b": {"on": {"FINISH": "c"}}, "c": {"type": "final"}}
    chart = {"id": "m", "initial": "a", "context": {"n": 1}, "states": states, **keys}
    return perdure.load(chart, guards=GUARDS | (functions or {}))


def test_each_kind_has_its_reason_and_its_own_line_in_the_log(caplog):
    simulator = Simulator(guarded(expr("event.ok")))
    reasons = []
    for event in "FINSH", "FINISH", {"type": "GO", "ok": 0}, {"type": "GO", "ok": 1}, "FINISH", "FINISH":
        reasons.append(simulator.can(event).reason)
        simulator.send(event)
    assert [each and (each.kind, each.event_type, each.state, each.message) for each in reasons] == [
        ("unknown", "FINSH", "a", "the chart 'm' has no event 'FINSH'; did you mean 'FINISH'?"),
        ("state", "FINISH", "a", "'FINISH' is not taken in state 'a'"),
        ("guard", "GO", "a", "the guard 'event.ok' refused 'GO' in state 'a'"),
        None,
        None,
        ("finished", "FINISH", "c", "'FINISH' came after the instance had finished, with the status done"),
    ]
    assert caplog.messages == [
        "No transition defined for event 'FINSH' in state 'a'",
        "Event 'FINISH' is not taken in state 'a', only in others",
        "Event 'GO' was refused in state 'a' by the guard 'event.ok'",
        "Event 'FINISH' came after the instance had finished in state 'c'",
    ]


@pytest.mark.parametrize(
    ("guards", "name", "message"),
    [
        (["no"], "no", None),
        (["low"], "low", "too low"),
        (["no", "low", "late"], "low", "too low"),
        ([expr("context.n > 1"), "no"], "context.n > 1", None),
        ([both("yes", "no", "low")], "no", None),
        ([both("yes", both("yes", "late"))], "late", "too late"),
        ([both(negated("low"), "no")], "no", None),
        ([both(either("low", "yes"), "no")], "no", None),
        ([either("no", "late", "low")], "late", "too late"),
        ([either("no", expr("context.n > 1"))], "no or context.n > 1", None),
        ([negated("yes")], "not yes", None),
        ([negated(either("low", "yes"))], "not (low or yes)", None),
        (["plain"], "plain", None),
        ([both("yes", "plain")], "plain", None),
        (["worded"], "low", "too low"),
    ],
)
def test_the_reason_names_the_part_that_was_false(guards, name, message):
    machine = guarded(*guards)
    declared = {"plain": both("yes", "no"), "worded": both("yes", "low")}
    simulator = Simulator(perdure.load({**machine.chart.document, "guards": declared}, guards=GUARDS))
    for _ in range(2):  # The second time, the plan comes from the cache.
        reason = simulator.can("GO").reason
        assert (reason.kind, reason.guard) == ("guard", name)
        assert reason.message == str(reason) == (message or f"the guard {name!r} refused 'GO' in state 'a'")


@pytest.mark.parametrize("guards", [["low", "yes"], [negated("low")], [either("low", "yes")]])
def test_a_refusal_is_only_false_so_the_event_may_still_be_taken(guards):
    simulator = Simulator(guarded(*guards))
    verdict = simulator.can("GO")
    assert verdict and verdict.reason is None and simulator.snapshot.state == "a"
    assert simulator.send("GO", strict=True).state == "b"


def test_the_refusal_of_an_eventless_transition_is_not_the_events():
    simulator = Simulator(guarded("no", state={"always": {"target": "b", "guard": "late"}}))
    assert (simulator.can("GO").reason.guard, simulator.can("FINISH").reason.kind) == ("no", "state")


def test_no_guard_is_asked_twice():
    asked = []
    functions = {"first": lambda: asked.append(1), "second": lambda event: asked.append(2) or refusing("no")({})}
    simulator = Simulator(guarded("first", both("yes", "second"), functions=functions))
    simulator.send("GO")
    with pytest.raises(Refusal, match=r"^no$"):
        simulator.send("GO", strict=True)
    assert asked == [1, 2, 1, 2]


class OverLimit(Refusal):
    def __init__(self, limit):
        super().__init__(f"over {limit}")
        self.limit = limit


def test_a_subclass_is_kept_and_what_the_guard_raised_is_not_changed():
    shared = OverLimit(5)

    def guard():
        raise shared

    with pytest.raises(OverLimit) as caught:
        Simulator(guarded("limit", functions={"limit": guard})).send("GO", strict=True)
    assert (caught.value.limit, caught.value.guard, caught.value.message, shared.guard) == (5, "limit", "over 5", None)


def test_a_reason_can_go_to_another_process():
    reason = pickle.loads(pickle.dumps(Simulator(guarded("low")).can("GO").reason))
    assert (reason.kind, reason.guard, str(reason)) == ("guard", "low", "too low")


def test_a_guard_that_returns_its_refusal_does_not_pass():
    with pytest.raises(perdure.TransitionError, match="raise it"):
        Simulator(guarded("slip", functions={"slip": lambda: Refusal("no")})).send("GO")


def test_a_strict_send_takes_no_event_of_the_machines_own():
    simulator = Simulator(guarded("yes"))
    for call in simulator.can, lambda event: simulator.send(event, strict=True):
        with pytest.raises(perdure.DataError, match="reserved"):
            call("xstate.stop")
    assert simulator.send("xstate.stop").status == "stopped"


def test_wildcards_count_as_taking_an_event_and_deferring_it_elsewhere_does_not():
    states = {"a": {"defer": ["LATER"]}, "b": {"defer": ["*"], "on": {"pay.*": "a", "LATER": "a"}}}
    simulator = Simulator(perdure.load({"initial": "a", "states": states}))
    assert [simulator.can(event).reason.kind for event in ("pay.card", "other")] == ["state", "unknown"]
    assert simulator.can("LATER") and not simulator.snapshot.ledger.deferred
    assert simulator.send("LATER", strict=True).ledger.deferred == [{"type": "LATER"}]


def test_a_table_names_the_guard_of_a_row_and_not_its_queueing():
    row = {"from": "a", "event": "go", "to": "b", "guards": ["n > 0", "member(who)"], "queued": True}

    def member(name):
        if name != "ann":
            raise Refusal(f"{name} is no member")
        return False

    machine = perdure.load({"states": {"a": {}, "b": {}}, "transitions": [row]}, guards={"member": member})
    events = [{"n": 0, "who": "ann"}, {"n": 1, "who": "ann"}, {"n": 1, "who": "bob"}]
    reasons = [Simulator(machine).can({"type": "go", **each}).reason for each in events]
    assert [each.guard for each in reasons] == ["n > 0", "member", "member"]
    assert reasons[2].message == "bob is no member"


def test_a_child_is_asked_by_its_name():
    parent = {"initial": "a", "states": {"a": {"invoke": {"id": "child", "src": "child"}}}}
    simulator = Simulator(perdure.load(parent, actors={"child": guarded("low")}))
    assert (simulator.can("GO").reason.kind, simulator.can("GO", to="child").reason.message) == ("unknown", "too low")


@dataclass
class Claim:
    cents: int = 500


@dataclass
class Approve:
    limit: int


def within_authority(context: Claim, event: Approve) -> bool:
    if context.cents > event.limit:
        raise Refusal("over your authority")
    return True


def test_a_typed_chart_refuses_from_a_guard_and_not_from_an_update():
    chart = perdure.Chart("claim", Claim)
    waiting, approved = chart.state("waiting"), chart.final("approved")

    @waiting.on(Approve, to=approved, when=waiting.is_active & within_authority)
    def note(context: Claim, event: Approve) -> None:
        raise Refusal("not here")

    simulator = Simulator(chart)
    reason = simulator.can(Approve(100)).reason
    assert (reason.guard, reason.message) == ("within_authority", "over your authority")
    with pytest.raises(perdure.TransitionError, match="not here; only a guard can refuse"):
        simulator.send(Approve(900))


def test_from_an_actor_it_is_a_failure_like_any_other():
    attempts = []

    def work():
        attempts.append(1)
        raise Refusal("not now")

    states = {"a": {"invoke": {"src": "work", "onError": "b"}}, "b": {"type": "final", "output": expr("event.error")}}
    machine = perdure.load({"initial": "a", "states": states}, actors={"work": work})
    output = Simulator(machine, retry=perdure.Retry(max_retries=1)).advance("1h").output
    assert (output["type"], output["message"], len(attempts)) == ("Refusal", "not now", 2)
