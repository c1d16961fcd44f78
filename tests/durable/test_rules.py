"""The rules with no host: nothing here calls a function, waits or reads a clock."""

import pytest

import perdure
from perdure.durable import rules
from perdure.durable.agenda import Agenda, Arrival, Ending, Parent, Task
from perdure.durable.attempts import AttemptOutcome, Supervision

SUCCEEDED = AttemptOutcome("succeeded", 1)
FAILED = AttemptOutcome.of_error(OSError("down"), is_retryable=True)


class Instance:
    id, new_task = "a", Task
    policy = rules.Policy(perdure.Retry(max_retries=2, base_delay=100))

    def __init__(self, first, parent=None):
        states = {"first": {"on": {"GO": "last"}, **first}, "last": {"type": "final", "entry": "refund"}}
        self.machine = perdure.load({"id": "subject", "initial": "first", "states": states})
        self.agenda, self.index = Agenda(parent=parent), 0
        self.commit(self.machine.begin(None, 0))

    def is_child(self, src):
        return src == "child"

    def commit(self, step):
        self.snapshot = step.snapshot
        rules.record(self, step, self.index)
        self.index += 1

    def send(self, type):
        self.agenda.inbox.append(Arrival({"type": type}, 0))
        rules.take_event(self, due := rules.next_transition(self, 0))
        self.commit(self.machine.step(self.snapshot, due.event, 0))

    def turn(self, expected):
        order, task = rules.next_effect(self)
        assert (order, task.name) == expected
        return task

    def attempt(self, task, outcome, now=0):
        rules.attempt_began(task)
        return rules.attempt_ended(self, task, outcome, now)


def test_an_action_keeps_its_turn_through_its_retries_and_then_fails_for_good():
    instance = Instance({"entry": ["charge", "ship"]})
    instance.agenda.inbox.append(Arrival({"type": "GO"}, 0))
    for now, due in ((0, 100), (100, 300)):
        assert instance.attempt(instance.turn(("attempt", "charge")), FAILED, now) == "retried"
        assert (rules.next_wake(instance, now), rules.next_transition(instance, now)) == (due, None)
    assert instance.attempt(instance.turn(("attempt", "charge")), FAILED, 300) == "failed_for_good"
    assert rules.next_effect(instance) is None


def test_an_actors_last_failure_goes_to_the_chart():
    instance = Instance({"invoke": {"id": "pay", "src": "charge", "retry": False}})
    assert instance.attempt(instance.turn(("start", "charge")), FAILED) == "gave_error"
    assert rules.next_transition(instance, 0).event["type"] == "xstate.error.actor.pay"


@pytest.mark.parametrize(("accepted", "origin"), [(49, "inbox"), (50, "timer")])
def test_timers_and_events_take_turns_by_their_times(accepted, origin):
    instance = Instance({"after": {"50": "last"}})
    instance.agenda.inbox.append(Arrival({"type": "GO"}, accepted))
    assert rules.next_transition(instance, 1000).origin == origin


@pytest.mark.parametrize("settle", [False, True])
def test_only_settle_makes_later_effects_wait_for_a_stopped_function(settle):
    instance = Instance({"invoke": {"src": "charge", "settle": settle}})
    rules.attempt_began(charge := instance.turn(("start", "charge")))
    instance.send("GO")
    instance.turn(("cancel", "charge"))
    assert (rules.next_effect(instance) is None) == settle
    rules.attempt_ended(instance, charge, FAILED, 0)
    instance.turn(("attempt", "refund"))
    assert not (instance.agenda.actors or instance.agenda.inbox)


def test_a_child_whose_last_action_fails_reports_that_in_place_of_its_output():
    instance = Instance({}, Parent("parent", "kid", 1))
    instance.send("GO")
    refund = instance.turn(("attempt", "refund"))
    assert instance.attempt(refund, FAILED._replace(kind="refused")) == "failed_for_good"
    rules.abandon(instance, Ending("error", error=refund.error))
    (report,) = instance.agenda.queue
    assert report.effect.event["type"] == "xstate.error.actor.kid"


@pytest.mark.parametrize(("ending", "results"), [(Ending("stopped"), 0), (Ending("done", 1), 1)])
def test_a_stopped_child_has_a_late_result_only_if_it_ended_by_itself(ending, results):
    instance = Instance({"invoke": {"id": "kid", "src": "child"}})
    instance.policy = rules.Policy(perdure.Retry(), keeps_late_results=True)
    instance.attempt(instance.turn(("attempt", "child")), SUCCEEDED)
    instance.send("GO")
    instance.attempt(stop := instance.turn(("attempt", "child")), SUCCEEDED)
    rules.child_reported(instance, ending.as_event("kid", stop.effect.token), 0)
    assert (len(instance.agenda.inbox), instance.agenda.children) == (results, {})


def test_abandoning_forgets_the_actor_that_failed_and_stops_the_others():
    instance = Instance({"invoke": [{"src": "make"}, {"src": "child"}]})
    make = instance.turn(("start", "make"))
    instance.attempt(instance.turn(("attempt", "child")), SUCCEEDED)
    assert instance.attempt(make, AttemptOutcome.unfit(ValueError())) == "failed_for_good"
    (token,) = instance.agenda.children
    rules.abandon(instance, Ending("error", error=make.error), settles=[token])
    assert not instance.agenda.actors
    assert [(task.effect.token, task.effect.settle) for task in instance.agenda.queue] == [(token, True)]


def test_a_function_is_interrupted_once_and_an_overdue_attempt_has_failed():
    supervision = Supervision(settles=True)
    assert (supervision.time_out(), supervision.stop()) == (True, False)
    assert supervision.outcome(SUCCEEDED).fault.error["type"] == "TimeoutError"
