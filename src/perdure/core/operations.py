"""Compiling the parts of a chart that do something. Each becomes a function that changes a step."""

from collections.abc import Callable, Iterable, Iterator, Set, ValuesView
from itertools import groupby, islice
from typing import Any

from perdure.chart import model
from perdure.chart.data import MAX_NAME_LENGTH, SMALL, Event, brief, is_slight, kind_name
from perdure.chart.model import Act, After, Call, Chart, Invoke, State, Term, Transition
from perdure.chart.problems import Place, Problems
from perdure.chart.records import SENDER, as_text, is_model
from perdure.chart.source import Embeddable
from perdure.core import fanout, relatives
from perdure.core.bindings import Bindings
from perdure.core.calling import Callee
from perdure.core.context import validate_context
from perdure.core.effects import LOG, LOG_CALLEE, Action, Emit
from perdure.core.snapshot import XSTATE_6_STOP
from perdure.core.step import Step
from perdure.core.terms import Evaluate, TermCompiler, with_params
from perdure.errors import DataError

Operation = Callable[[Step], None]
# An action's name, retry settings and function.
Site = tuple[str, Any, Callee | None]

TIMER = "xstate.timer."


def event_of(value: Any, takes_xstate_6_stop: bool = False) -> Event:
    """An event that a chart makes. It may be computed from outsiders' data, so it cannot pass for an internal one."""
    event = {"type": value} if isinstance(value, str) else value
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        raise DataError(f"an event is text or a mapping with text as its 'type', not {kind_name(value)}")
    is_stop = event["type"] == XSTATE_6_STOP and not takes_xstate_6_stop
    if name_of(event["type"], "an event's type").startswith("xstate.") or is_stop:
        raise DataError(f"{brief(event['type'])} is reserved: only the machine itself makes 'xstate.' events")
    return event


def name_of(value: Any, what: str) -> str:
    name = value if value.__class__ is str else as_text(value)
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or "\0" in name:
        raise DataError(f"{what} must be text of 1 to {MAX_NAME_LENGTH} characters with no NUL, not {brief(value)}")
    return name


class Operations(TermCompiler):
    """Every state and transition is compiled at once, so that all faults of the bound functions show at load."""

    def __init__(self, chart: Chart, bindings: Bindings, problems: Problems) -> None:
        super().__init__(chart, bindings, problems)
        # No transition needs this model for its result, so a name without one does not count as unbound.
        found = bindings.find("models", chart.context_model) if chart.context_model else None
        self.context_model = found if is_model(found) else None
        self.places: dict[Callable[[Step], Any], Place] = {}
        self.actions: dict[str, Callee | None] = {LOG: LOG_CALLEE}
        # By state, what starts each of its timers and invokes.
        self.starts: dict[int, dict[str, Operation]] = {}
        self.sites: dict[Operation, tuple[Site, ...]] = {}
        self.actors: dict[str, Any] = {}
        self.delays: dict[str, Evaluate] = {}
        self.timed_out: dict[str, str] = {}
        # Whether it passes events on to a table's detached parts, or to children with `autoForward`.
        self.forwards = self.auto_forwards = False
        # A chart that has a transition for XState 6's stop takes it as an ordinary event.
        self.takes_xstate_6_stop = any(XSTATE_6_STOP in state.on for state in chart.states)
        self.guards: dict[Transition, Evaluate] = {}
        self.of_transition: dict[Transition, list[Operation]] = {}
        self.entry = [self._entry(state) for state in chart.states]
        self.exit_actions = [self.acts(state.exit) for state in chart.states]
        self.exit = [self._exit(state) for state in chart.states]
        self.outputs = [self.data(state.output, "output") for state in chart.states]
        self.context = self.placed(self.data(chart.context, "context"), ("context",))
        self.reads_input = self.placed(self.reading_of_input(chart.context), ("context",))
        self.validate_start = self.placed(self._validate_start, ("context",))
        for state in chart.states:
            initial = [state.initial] if state.initial else []
            for transition in (*initial, *state.always, *(each for group in state.on.values() for each in group)):
                self.of_transition[transition] = self.acts(transition.actions)
                if transition.guard is not None:
                    self.guards[transition] = self.placed(self.guard(transition.guard), transition.place)

    def placed(self, function: Callable[[Step], Any], place: Place) -> Callable[[Step], Any]:
        self.places.setdefault(function, place)
        return function

    def joined(self, operations: Iterable[Operation]) -> tuple[Operation, ...]:
        """Actions without arguments that follow each other become one operation."""
        found: list[Operation] = []
        for is_plain, group in groupby(operations, self.sites.__contains__):
            run = list(group)
            found += [_calls(tuple(site for each in run for site in self.sites[each]))] if is_plain else run
        return tuple(found)

    def actor_callee(self, src: str) -> Callee | None:
        actor = self.actors.get(src)
        return actor if isinstance(actor, Callee) else None

    def _entry(self, state: State) -> list[Operation]:
        # A message to a child has to follow the child's start.
        posts = [act for act in state.entry if state.invokes and isinstance(act, model.Post)]
        late = [post for post in posts if post.to == "child" and not post.keeps_place]
        early = self.acts(act for act in state.entry if not any(act is each for each in late))
        starts = [(after.key, self.placed(self._arm(after), after.place)) for after in state.after]
        starts += [(invoke.id, self.placed(self._invoke(invoke), invoke.place)) for invoke in state.invokes]
        if starts:
            self.starts[state.index] = dict(starts)
        operations = [*early, *(operation for _, operation in starts)]
        if state.invokes and _has_send_in_place(state.entry):
            hold, release = relatives.holding_sends(state.invokes)
            operations = [hold, *operations, release]
        return [*operations, *self.acts(late)]

    def _exit(self, state: State) -> list[Operation]:
        return [
            *(_stop(invoke.id) for invoke in state.invokes if invoke.settle),
            *self.exit_actions[state.index],
            *(_disarm(after.key) for after in state.after),
            *(_stop(invoke.id) for invoke in state.invokes if not invoke.settle),
        ]

    def _arm(self, after: After) -> Operation:
        key = after.key
        delay = self.delays[key] = self.placed(self.delay(after.delay), after.place)
        if after.actor:
            self.timed_out[key] = after.actor

        def arm(step: Step) -> None:
            value = delay(step)
            if value.__class__ is dict:
                step.own().deadlines[key] = {"at": value["at"], "now": step.now, "event": step.event}
            step.schedule(key, value)

        return arm

    def _actor(self, invoke: Invoke) -> dict[str, Any]:
        found = self.find("actors", invoke.src, invoke.place)
        is_machine = isinstance(found, Embeddable)
        self.actors[invoke.src] = found if is_machine else self.callee(found, Call(invoke.src, invoke.place))
        self.auto_forwards |= invoke.auto_forward
        return {"src": invoke.src, **({"settle": True} if invoke.settle else {}), **relatives.links_of(invoke)}

    def _starter(self, invoke: Invoke, actor: dict[str, Any]) -> Callable[..., None]:
        """What starts the actor. A spawn gives it the id."""
        input, callee = self.data(invoke.input, "input"), self.actor_callee(invoke.src)
        has_links = bool(relatives.links_of(invoke))

        def start(step: Step, id: str = invoke.id) -> None:
            step.start(id, input(step), actor, invoke.retry, callee)
            if has_links:
                relatives.link(step, id)

        return start

    def _invoke(self, invoke: Invoke) -> Operation:
        actor = self._actor(invoke)
        if invoke.each is None:
            return self._starter(invoke, actor)
        input, callee = self.data(invoke.input, "input"), self.actor_callee(invoke.src)
        each = self.term(invoke.each, _items)
        item_input = input if invoke.input else lambda step: step.check(step.item, "item")

        def begin(step: Step) -> None:
            fanout.begin(step, invoke, actor, each(step), item_input, callee)

        return begin

    def acts(self, acts: Iterable[Act]) -> list[Operation]:
        return [self.placed(self._act(act), act.place) for act in acts]

    def _act(self, act: Act) -> Operation:
        match act:
            case Call():
                return self._call(act)
            case model.Assign():
                return self._validated(self._assign(act.values), act.values)
            case model.Post():
                return self._post(act)
            case model.Spawn():
                return self._spawn(act)
        value = self.event(act.value) if act.verb == "emit" else self.data(act.value, act.verb)
        match act.verb:
            case "cancel":
                return lambda step: step.cancel(TIMER + name_of(value(step), "a timer's id"))
            case "stop":
                return lambda step: step.stop(name_of(value(step), "a child's id"))
            case "emit":
                return lambda step: step.effects.append(Emit(event_of(value(step), self.takes_xstate_6_stop)))
        return lambda step: step.effects.append(
            Action(LOG, value(step), {}, step.context, step.event, callee=LOG_CALLEE)
        )

    def _sequence(self, acts: Iterable[Act]) -> Operation:
        operations = self.acts(acts)

        def run_all(step: Step) -> None:
            for operation in operations:
                operation(step)

        return operations[0] if len(operations) == 1 else run_all

    def _call(self, call: Call) -> Operation:
        function = self.find("actions", call.name, call.place, call.fallback is not None)
        if function is None and call.fallback is not None:
            # A table's built-in has its arguments in its own terms already.
            is_table = bool(call.args) or any(act.place == call.place for act in call.fallback)
            params = None if is_table else self.optional(call.params)
            return with_params(params, self.meaning(call.fallback, self._sequence))
        name, retry = call.name, call.retry
        callee = self.actions[name] = self.callee(function, call)
        args = self.data(model.Items(call.args), "arguments") if call.args else None
        params = self.data(call.params, "params") if call.params else None
        if args is None and params is None:
            sites = ((name, retry, callee),)
            operation = _calls(sites)
            self.sites[operation] = sites
            return operation

        def call_later(step: Step) -> None:
            values, keywords = args(step) if args else [], params(step) if params else {}
            context, event, input = step.context, step.event, step.ledger.input
            action = Action(name, values, keywords, context, event, input, step.now, retry, callee, step.deps)
            step.effects.append(action)

        return call_later

    def _validated(self, assign: Operation, values: Term) -> Operation:
        function = self.bindings.find("functions", values.name) if isinstance(values, model.Function) else None
        context_model = self.context_model
        if context_model is None or (isinstance(function, Callee) and function.validates_context):
            return assign

        def assign_and_validate(step: Step) -> None:
            old = step.context
            assign(step)
            if step.replay is None:
                validate_context(context_model, step.context, old)

        return assign_and_validate

    def _validate_start(self, step: Step) -> None:
        if step.replay is None:
            validate_context(self.context_model, step.context, None)

    def _assign(self, values: Term) -> Operation:
        if isinstance(values, model.Fields):
            fields = [(key, self.term(member), f"context.{key}") for key, member in values.fields]

            def assign_fields(step: Step) -> None:
                context = step.context.copy()
                for key, evaluate, name in fields:
                    value = evaluate(step)
                    context[key] = (
                        value if value.__class__ is int and -SMALL < value < SMALL else step.check(value, name)
                    )
                step.context = context

            if len(fields) != 1:
                return assign_fields
            key, evaluate_field, name = fields[0]

            def assign_field(step: Step) -> None:
                value, context = evaluate_field(step), step.context.copy()
                context[key] = value if value.__class__ is int and -SMALL < value < SMALL else step.check(value, name)
                step.context = context

            call = self.context_calls.get(evaluate_field)
            return call.as_assignment(key, name, assign_field) if call else assign_field
        evaluate = self.term(values, _patch)
        is_checked = isinstance(values, model.Function)

        def assign(step: Step) -> None:
            patch = evaluate(step) if is_checked else step.check(evaluate(step), "context")
            if not isinstance(patch, dict):
                raise DataError(f"an assignment gives a mapping of the fields to change, not {kind_name(patch)}")
            step.context = step.context | patch

        return assign

    def _post(self, post: model.Post) -> Operation:
        event, to = self.event(post.event), post.to
        target, id = self.optional(post.target), self.optional(post.id)
        delay = None if post.delay is None else self.delay(post.delay)

        def deliver(step: Step) -> None:
            if post.is_forward and step.event["type"].startswith("xstate."):
                return
            message = event_of(event(step), self.takes_xstate_6_stop)
            if post.sender:
                message[SENDER] = post.sender
            recipient = name_of(target(step), "a recipient's id") if target else None
            if delay:
                name = name_of(id(step), "a timer's id") if id else f"#{step.ledger.serial + 1}"
                delivery = relatives.delivery(step, to, recipient, message, post.keeps_place)
                step.schedule(TIMER + name, delay(step), delivery)
            elif to == "self":
                step.raise_event(message)
            elif post.keeps_place and to in ("child", "system") and step.unstarted and recipient in step.unstarted:
                step.unstarted[recipient].append(message)
            else:
                step.send(to, recipient, message)

        return deliver

    def _spawn(self, spawn: model.Spawn) -> Operation:
        actor, src = self._actor(spawn.actor), spawn.actor.src
        if spawn.detached:
            actor["detached"] = True
        if spawn.forwarded:
            actor["forwarded"], self.forwards = list(spawn.forwarded), True
        id, start_as = self.optional(spawn.id), self._starter(spawn.actor, actor)
        is_sub_machine = src.startswith(f"{self.chart.id}.") and spawn.detached

        def start(step: Step) -> None:
            name = name_of(id(step), "a child's id") if id else f"{src}#{step.ledger.serial + 1}"
            if not (is_sub_machine and name in step.ledger.actors):
                start_as(step, name)

        return start


def _has_send_in_place(acts: Iterable[Act]) -> bool:
    return any(
        _has_send_in_place(act.fallback or ())
        if isinstance(act, Call)
        else isinstance(act, model.Post) and act.keeps_place
        for act in acts
    )


def _items(answer: Any, step: Step) -> Any:
    """A function may give a fan-out's items as any collection, or as a generator."""
    if isinstance(answer, tuple | range | Set | ValuesView | Iterator):
        answer = list(islice(answer, fanout.MAX_ITEMS + 1))  # One more is enough for the limit to refuse them.
    return step.check(answer, "each")


def _patch(answer: Any, step: Step) -> Any:
    return answer.copy() if is_slight(answer) else step.check(answer, "context")


def _calls(sites: tuple[Site, ...]) -> Operation:
    blank = object.__new__

    def call_later(step: Step) -> None:
        effects, context, event = step.effects, step.context, step.event
        input, now, deps = step.ledger.input, step.now, step.deps
        for name, retry, callee in sites:
            # Setting the fields takes half the time of calling `Action`, and a usual transition does little else.
            action = blank(Action)
            action.type = name
            action.args = []
            action.params = {}
            action.context = context
            action.event = event
            action.input = input
            action.now = now
            action.retry = retry
            action.callee = callee
            action.deps = deps
            action.effect = None
            effects.append(action)

    return call_later


def _stop(id: str) -> Operation:
    return lambda step: step.stop(id)


def _disarm(key: str) -> Operation:
    def disarm(step: Step) -> None:
        step.cancel(key)
        if key in step.ledger.deadlines:
            del step.own().deadlines[key]

    return disarm
