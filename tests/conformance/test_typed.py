"""Each recorded chart, declared again through `perdure.Chart`, with Python functions in place of its expressions."""

import re
from dataclasses import dataclass
from functools import cache

import perdure
from perdure.testing import Simulator
from tests.conformance.traces import each_trace


@dataclass
class Counter:
    n: int


def named(name, function):
    function.__name__ = name
    return function


def listed(value):
    return value if isinstance(value, list) else [] if value is None else [value]


@cache
def guard_of(text):
    if below := re.fullmatch(r"context\.n < (\d+)", text):
        return named(f"is_below_{below[1]}", lambda context: context.n < int(below[1]))
    divisor, rest = map(int, re.fullmatch(r"context\.n % (\d+) == (\d+)", text).groups())
    return named(f"leaves_{rest}_of_{divisor}", lambda context: context.n % divisor == rest)


@cache
def update_of(text):
    amount = int(re.fullmatch(r"context\.n \+ (\d+)", text)[1])
    return named(f"add_{amount}", lambda context: setattr(context, "n", context.n + amount))


def task(context):
    raise AssertionError("the test answers for it")


class Rebuilt:
    def __init__(self, config):
        self.ran, self.by_id = [], {}
        self.chart = perdure.Chart(config["id"], Counter, parallel=config.get("type") == "parallel")
        self.states = {}
        self.add_states((), self.chart, config)
        for path, (state, each) in self.states.items():
            self.add_behaviour(path, state, each)

    def add_states(self, path, state, config):
        self.states[path], self.by_id[config["id"]] = (state, config), path
        for name, child in config.get("states", {}).items():
            if child.get("type") == "history":
                default = self.find((*path, name), child["target"]) if "target" in child else None
                made = state.history(name, deep=child["history"] == "deep", default=default, id=child["id"])
            else:
                made = getattr(state, child.get("type", "state"))(name, id=child["id"])
            self.add_states((*path, name), made, child)

    def find(self, source, target):
        first, *rest = target.split(".")
        start = self.by_id[first[1:]] if first.startswith("#") else (*source[:-1], first) if first else source
        return self.states[(*start, *rest)][0]

    def add_behaviour(self, path, state, config):
        def declare(method, transitions, *trigger):
            for each in listed(transitions):
                guard = each.get("guard")
                when = guard and (
                    guard_of(guard["@expr"])
                    if "@expr" in guard
                    else self.find(path, guard["params"]["stateId"]).is_active
                )
                to = [self.find(path, target) for target in listed(each.get("target"))]
                self.add_actions(
                    method(*trigger, to=to, when=when, reenter=each.get("reenter", False)), each.get("actions")
                )

        if "initial" in config:
            state.initial(to=self.states[(*path, config["initial"])][0])
        self.add_actions(state.entry, config.get("entry"))
        self.add_actions(state.exit, config.get("exit"))
        for event, transitions in config.get("on", {}).items():
            declare(state.on, transitions, event)
        for delay, transitions in config.get("after", {}).items():
            declare(state.after, transitions, int(delay))
        declare(state.always, config.get("always"))
        declare(state.done, config.get("onDone"))
        if invoke := config.get("invoke"):
            running = state.invoke(task, id=invoke["id"])
            declare(running.done, invoke.get("onDone"))
            declare(running.error, invoke.get("onError"))

    def add_actions(self, actions, configs):
        for each in listed(configs):
            match each:
                case {"type": "@xstate.assign"}:
                    actions.update(update_of(each["context"]["n"]["@expr"]))
                case {"type": "@xstate.raise"}:
                    actions.raise_event(each["event"], after=each.get("delay"), id=each.get("id"))
                case {"type": "@xstate.cancel"}:
                    actions.cancel(each["id"])
                case {"type": name}:
                    actions.action(named(name, lambda name=name: self.ran.append(name)))


@each_trace
def test_a_chart_rebuilt_in_python_does_what_xstate_did(trace):
    rebuilt = Rebuilt(trace.chart)
    simulator = Simulator(rebuilt.chart, Counter(**trace.chart["context"]), run_actors=False)
    for step in trace.steps:
        match step.do:
            case {"send": event}:
                simulator.send(event)
            case {"advance": milliseconds}:
                simulator.advance(milliseconds)
            case {"resolve": invoke_id}:
                simulator.resolve(invoke_id, "result")
            case {"reject": invoke_id}:
                simulator.reject(invoke_id, RuntimeError("failed"))
        step.check(simulator.snapshot, rebuilt.ran)
    assert [action.type for action in simulator.actions] == rebuilt.ran
