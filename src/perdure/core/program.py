"""A compiled chart, and the macrostep: one event in, and all that follows from it until the machine is at rest."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from perdure.chart.data import Event, kind_name
from perdure.chart.model import Chart, descriptors
from perdure.chart.problems import Problems
from perdure.chart.records import SENDER
from perdure.core import fanout, relatives
from perdure.core.bindings import Bindings
from perdure.core.calling import failure_data
from perdure.core.configuration import Configuration, Configurations
from perdure.core.operations import TIMER, Operations, event_of, name_of
from perdure.core.planner import Plan, Planner
from perdure.core.snapshot import CHILD_ENDED, RELEASE, ROUTE, SNAPSHOT, STOP, WATCH, XSTATE_6_STOP, Ledger
from perdure.core.step import Step
from perdure.core.terms import Evaluate
from perdure.errors import DataError, LoopError, Refusal, TransitionError, path_text

MAX_MICROSTEPS = 1000

_TIMERS = ("xstate.after.", "xstate.timeout.", TIMER)
_DONE, _ERROR = "xstate.done.actor.", "xstate.error.actor."


@dataclass(slots=True, eq=False)
class Question:
    """A node of the cached decision tree: a guard or history record to evaluate. `path` has the earlier answers."""

    ask: Evaluate
    is_guard: bool
    path: tuple[Any, ...]
    branches: "dict[Any, Question | Plan]" = field(default_factory=dict)


class _UndecidedError(Exception):
    pass


class Program:
    def __init__(self, chart: Chart, bindings: Bindings, problems: Problems) -> None:
        self.chart = chart
        self.compiled = Operations(chart, bindings, problems)
        self.configurations = Configurations(chart)
        self.has_choices = any(state.kind == "choice" for state in chart.states)
        self.first_plan: Plan | None = None
        # Only configurations from this cache take the fast path. Choices and forwarding rule it out.
        is_slow = self.has_choices or self.compiled.forwards or self.compiled.auto_forwards
        self.fast_path_owner = None if is_slow else self.configurations

    def is_stop(self, event: Event) -> bool:
        """Whether an event that the machine has not accepted yet will stop it."""
        return event["type"] == STOP or (event["type"] == XSTATE_6_STOP and not self.compiled.takes_xstate_6_stop)

    def begin(self, step: Step, input: Any) -> None:
        step.configuration = Configuration(self.configurations, frozenset())
        step.context, step.ledger, step.effects = {}, Ledger(input=input), []
        step.event = {"type": "xstate.init", "input": input}
        context = self._evaluate(self.compiled.context, step)
        if not isinstance(context, dict):
            raise TransitionError(f"the context must be a mapping, not {kind_name(context)}")
        merges = isinstance(input, dict) and not self._evaluate(self.compiled.reads_input, step)
        step.context = {**context, **input} if merges else context
        if self.compiled.context_model:
            self._evaluate(self.compiled.validate_start, step)
        if self.first_plan is None:
            self.first_plan = Planner(self.compiled, step.configuration, lambda question: ()).first_plan()
        self.take(step, self.first_plan)
        self.settle(step)
        self.conclude(step, None)

    def advance(self, step: Step) -> None:
        """Apply `step.event` to the state that `step` holds."""
        if step.configuration.owner is not self.configurations:
            step.configuration = self.configurations.of_value(step.configuration.value())
        before, context, type = step.configuration, step.context, step.event["type"]
        if step.ledger.status != "active":
            step.outcome = "late" if "token" in step.event and type.startswith("xstate.") else "ignored"
            return
        try:
            if type.startswith("xstate."):
                self._internal(step, type)
            else:
                self._external(step)
        except DataError as error:
            raise TransitionError(f"event {type!r} in state {step.configuration.text!r}: {error}") from error
        self.conclude(step, context)
        watcher = step.ledger.watcher if step.ledger.status == "active" else None
        if watcher and (type == WATCH or step.configuration.active != before.active or step.context != context):
            relatives.report_snapshot(step, watcher)

    def advance_fast(self, step: Step, type: str) -> None:
        """The fast path of `advance` for an outside event. It inlines `decide` and `take`, since calls cost most."""
        configuration, ledger, context = step.configuration, step.ledger, step.context
        node: Any = configuration.decisions.get(type)
        if node is None or not (
            ledger.plain and ledger.status == "active" and configuration.owner is self.fast_path_owner
        ):
            return self.advance(step)
        try:
            while node.__class__ is Question:
                ask = node.ask
                try:
                    answer = ask(step)
                except Exception as error:
                    raise self.fault(step, ask, error) from error
                if answer is not True and answer is not False and node.is_guard:
                    answer = step.truth(ask, answer)
                node = node.branches.get(answer) or self._explore(step, type, node, answer)
            if node.defers:
                step.defer()
                step.outcome = "deferred"
                return self.conclude(step, context)
            try:
                for operation in node.operations:
                    operation(step)
            except Exception as error:
                raise self.fault(step, operation, error) from error
            target = step.configuration = node.target
            if not (((target.has_eventless or step.raised) and self.settle(step)) or node.transitions or step.effects):
                step.outcome = "ignored"
        except DataError as error:
            raise TransitionError(f"event {type!r} in state {step.configuration.text!r}: {error}") from error
        if step.ledger is not ledger:
            self.conclude(step, context)

    def _external(self, step: Step, position: int | None = None) -> None:
        plan = self.decide(step, step.event["type"])
        if plan.defers:
            step.defer(position)
            step.outcome = "deferred"
            return
        if self.compiled.forwards:
            self._forward(step)
        if self.compiled.auto_forwards:
            relatives.auto_forward(step)
        self.take(step, plan)
        if not (self.settle(step) or plan.transitions or step.effects):
            step.outcome = "ignored"

    def _forward(self, step: Step) -> None:
        """Pass an event on to the detached sub-machines that have a row for it, but not back to where it came from."""
        event = step.event.copy()
        sender = event.pop(SENDER, None)
        names = () if event["type"].startswith("xstate.") else descriptors(event["type"])
        for id, actor in step.ledger.actors.items():
            if id != sender and any(name in actor.get("forwarded", ()) for name in names):
                step.send("child", id, event)

    def _internal(self, step: Step, type: str) -> None:
        if type == STOP:
            step.end("stopped")
        elif type == RELEASE:
            if (position := step.ledger.released) is None:
                step.outcome = "late"
            else:
                step.event = step.offered = step.own().deferred.pop(position)
                self._external(step, position)
        elif type.startswith(_TIMERS):
            self._timer(step, type)
        elif type.startswith((_DONE, _ERROR)):
            self._result(step, type)
        elif type.startswith(SNAPSHOT):
            self._child_snapshot(step, type)
        elif type == WATCH:
            relatives.note_watcher(step)
        elif type == ROUTE:
            step.send("system", name_of(step.event.get("to"), "a systemId"), event_of(step.event.get("event")))
        else:
            self._external(step)

    def _child_snapshot(self, step: Step, type: str) -> None:
        id = step.ledger.actor_id(type.removeprefix(SNAPSHOT), step.event.get("token"))
        actor = step.ledger.actors.get(id, {})
        if "watched" not in actor or step.event.get("token", actor["token"]) != actor["token"]:
            step.outcome = "late"
            return
        step.event = {"type": SNAPSHOT + id, "snapshot": step.event.get("snapshot"), "actorId": id}
        self._external(step)
        if step.outcome == "ignored":
            step.outcome = "applied"

    def _timer(self, step: Step, key: str) -> None:
        timer = step.ledger.timers.get(key)
        if timer is None or step.event.get("token", timer["token"]) != timer["token"]:
            step.outcome = "late"
            return
        del step.own().timers[key]
        step.event = timer.get("event", {"type": key})
        if timer.get("to", "self") != "self":
            to, target = step.address(timer["to"], timer["target"])
            step.send(to, None if CHILD_ENDED in timer and target in step.ledger.actors else target, step.event)
            return
        if key in self.compiled.timed_out:
            step.stop(self.compiled.timed_out[key])
        self._external(step)
        if step.outcome == "ignored" and "event" not in timer:
            step.outcome = "applied"

    def _result(self, step: Step, type: str) -> None:
        failed = type.startswith(_ERROR)
        id = step.ledger.actor_id(type.removeprefix(_ERROR if failed else _DONE), step.event.get("token"))
        type = (_ERROR if failed else _DONE) + id
        actor = step.ledger.actors.get(id)
        if actor is None or step.event.get("token", actor["token"]) != actor["token"]:
            step.outcome = "late"
            return
        if step.scratch is not None and "fan" in actor and fanout.only_starts_next(step.ledger, actor["fan"], failed):
            step.reuse_scratch_ledger()
        step.remove_actor(id)
        step.end_time_limit(id)
        key = "error" if failed else "output"
        event: Event | None = {"type": type, key: step.event.get(key), "actorId": id}
        if event and "fan" in actor:
            event = fanout.item_ended(step, actor, event, self.compiled.actor_callee(actor["src"]))
        if event is None:
            return
        step.event = event
        step.end_time_limit(event["actorId"])
        plan = self.decide(step, event["type"])
        if plan.defers:
            step.defer()
            step.outcome = "deferred"
        elif "error" in event and not plan.transitions:
            step.own().error = event["error"]
            step.end("error")
        else:
            self.take(step, plan)
            self.settle(step)

    def settle(self, step: Step) -> bool:
        """Take eventless transitions and raised events until there are none. Say whether any transition was taken."""
        moved, look = False, True
        recent: deque[Plan] | None = None
        for count in range(MAX_MICROSTEPS + 1):
            if step.ledger.status != "active":
                return moved
            plan = self.decide(step, None) if look and step.configuration.has_eventless else None
            if plan and plan.transitions:
                before = step.configuration.active, step.context, step.ledger.serial
                self.take(step, plan)
                # As in XState, an eventless transition that changes nothing is not taken again at once.
                look = before[0] != step.configuration.active or before[1] is not step.context
                look = look or before[2] != step.ledger.serial
            elif step.raised:
                step.event, look = step.raised.popleft(), True
                plan = self.decide(step, step.event["type"])
                if plan.defers:
                    step.defer()
                elif self.compiled.forwards:
                    self._forward(step)
                self.take(step, plan)
            else:
                if self.has_choices:
                    self._refuse_undecided_choice(step)
                return moved
            moved = moved or bool(plan.transitions)
            if count > MAX_MICROSTEPS - 50:
                recent = recent or deque()
                recent.append(plan)
        sources = dict.fromkeys(self.chart.states[each.source].id for plan in recent or () for each in plan.transitions)
        loop = " -> ".join(map(repr, [*sources, *list(sources)[:1]])) or f"the event {step.event['type']!r}"
        raise LoopError(f"the chart did not settle in {MAX_MICROSTEPS:,} steps; it loops through {loop}")

    def _refuse_undecided_choice(self, step: Step) -> None:
        for leaf in step.configuration.leaves:
            if leaf.kind == "choice":
                raise TransitionError(f"no branch of the choice {leaf.id!r} holds; add one without 'when'")

    def take(self, step: Step, plan: Plan) -> None:
        try:
            for operation in plan.operations:
                operation(step)
        except Exception as error:
            raise self.fault(step, operation, error) from error
        step.configuration = plan.target

    def _evaluate(self, evaluate: Evaluate, step: Step) -> Any:
        try:
            return evaluate(step)
        except Exception as error:
            raise self.fault(step, evaluate, error) from error

    def fault(self, step: Step, culprit: Callable[[Step], Any], error: Exception) -> TransitionError:
        place = path_text(self.compiled.places.get(culprit, ("output",)))
        data = failure_data(error)
        reason = data["message"] if isinstance(error, DataError) else f"{data['type']}: {data['message']}"
        if isinstance(error, Refusal):
            reason += "; only a guard can refuse an event"
        where = f"in state {step.configuration.text!r}" if step.configuration.active else "at the start"
        return TransitionError(f"{self.chart.id}: {place}: {reason} (event {step.event['type']!r} {where})")

    def decide(self, step: Step, type: str | None) -> Plan:
        node: Any = step.configuration.decisions.get(type) or self._explore(step, type, None, None)
        while node.__class__ is Question:
            answer = self._answer(node, step)
            node = node.branches.get(answer) or self._explore(step, type, node, answer)
        plan: Plan = node
        return plan

    def _answer(self, question: Question, step: Step) -> Any:
        try:
            answer = question.ask(step)
        except Exception as error:
            raise self.fault(step, question.ask, error) from error
        return step.truth(question.ask, answer) if answer.__class__ is not bool and question.is_guard else answer

    def _explore(self, step: Step, type: str | None, last: Question | None, answer: Any) -> Plan:
        """Plan a case that is new. No guard is asked twice: the answers given on the way here are repeated."""
        configuration = step.configuration
        known = iter((*last.path, answer) if last else ())
        path: list[Any] = []
        links: list[tuple[dict[Any, Any], Any]] = [(last.branches, answer) if last else (configuration.decisions, type)]
        fresh: list[Question | Plan] = []

        def ask(evaluate: Evaluate) -> Any:
            given = next(known, None)
            if given is None:
                question = Question(evaluate, evaluate in self.compiled.places, tuple(path))
                given = self._answer(question, step)
                fresh.append(question)
                links.append((question.branches, given))
            path.append(given)
            return given

        plan = Planner(self.compiled, configuration, ask).plan(type)
        self.configurations.grow(1 + len(fresh) * (1 + len(path) // 16) + len(plan.operations) // 16)
        self.configurations.filled.add(configuration)
        for (table, key), node in zip(links, [*fresh, plan], strict=True):
            table[key] = node
        return plan

    def conclude(self, step: Step, context_before: dict[str, Any] | None) -> None:
        if step.original is None and step.ledger.plain:
            return
        if step.ledger.deadlines and step.context is not context_before:
            self._rearm_deadlines(step)
        if step.ledger.deferred or step.ledger.released is not None:
            self._find_release(step)
        if step.original is not None:
            step.ledger.seal()

    def _rearm_deadlines(self, step: Step) -> None:
        """A deadline sees the context as it is now, and the time and event with which its state was entered."""
        now, event = step.now, step.event
        for key, deadline in list(step.ledger.deadlines.items()):
            step.now, step.event = deadline["now"], deadline["event"]
            value = self._evaluate(self.compiled.delays[key], step)
            step.now, step.event = now, event
            if isinstance(value, dict) and value["at"] != deadline["at"]:
                step.own().deadlines[key] = {**deadline, "at": value["at"]}
                self._evaluate(lambda step: step.schedule(key, value), step)  # noqa: B023

    def _find_release(self, step: Step) -> None:
        """After a change every deferred event is offered again, in order, unless it would surely be deferred."""
        ledger = step.ledger
        start = 0 if step.outcome == "applied" else ledger.released
        if start is not None and step.offered is not None and step.outcome == "deferred":
            start += 1
        positions = range(start, len(ledger.deferred)) if start is not None else ()
        defers = cache(partial(self._surely_defers, step)) if len(positions) > 1 else partial(self._surely_defers, step)
        found = next((each for each in positions if not defers(ledger.deferred[each]["type"])), None)
        if found != ledger.released:
            step.own().released = found

    def _surely_defers(self, step: Step, type: str) -> bool:
        def refuse(question: Evaluate) -> Any:
            raise _UndecidedError

        known = step.configuration.decisions.get(type)
        if known is not None:
            return isinstance(known, Plan) and known.defers
        try:
            return Planner(self.compiled, step.configuration, refuse).plan(type).defers
        except _UndecidedError:
            return False
