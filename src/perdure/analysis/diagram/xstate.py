"""A chart of either format as an XState 5 config.

XState 5 knows guards and delays only by name. So each computed one is named by its own wording, which an editor shows,
and declared at the top, where perdure finds its meaning again and XState does not look.
"""

import ast
import json
from collections.abc import Iterable
from typing import Any

from perdure.analysis.diagram.captions import inside, printable
from perdure.analysis.tree import written_at
from perdure.chart import model, syntax
from perdure.chart.expressions import Expression
from perdure.chart.load import is_table
from perdure.chart.model import Act, Call, Delay, Guard, Invoke, State, Term, Transition
from perdure.chart.source import FUNCTION
from perdure.chart.wording import wording
from perdure.core.machine import Machine

Config = dict[str, Any]

_OWN_NAMES = ("context", "event", "input", "now", "true", "false", "null")


def xstate(machine: Machine) -> str:
    return json.dumps(_Writer(machine).config(), indent=2) + "\n"


def _present(**config: Any) -> Config:
    return {key: value for key, value in config.items() if value is not None and value not in ([], {}, ())}


def _one_or_all(members: Iterable[Any]) -> Any:
    items = list(members)
    return items[0] if len(items) == 1 else items


class _Qualifier(ast.NodeTransformer):
    """Spells out where a table's bare name is looked up."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        node.args = [self.visit(each) for each in node.args]
        node.keywords = [self.visit(each) for each in node.keywords]
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in _OWN_NAMES:
            return node
        last = f" if {node.id!r} in event else {node.id}" if node.id == "instance_id" else ""
        return syntax.parse_expression(f"context.{node.id} if {node.id!r} in context else event.{node.id}{last}")


class _Writer:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.chart = machine, machine.chart
        self.shadowed = machine.program.compiled.shadowed
        self.is_table = is_table(machine.whole.chart.document)
        self.declared: dict[str, Config] = {"actions": {}, "guards": {}, "delays": {}}

    def config(self) -> Config:
        chart = self.chart
        head = _present(id=chart.id, version=chart.version, context=self.term(chart.context))
        head |= _present(tenant=self.term(chart.tenant), priority=self.term(chart.priority))
        index = {name: _present(value=self.term(it.value), type=it.type) for name, it in chart.index.items()}
        keys = {name: self.term(it) for name, it in chart.correlation_keys.items()}
        head |= _present(index=index, correlation_keys=keys)
        schemas = _present(input=chart.input_model, context=chart.context_model, events=dict(chart.event_models))
        return head | self.state(chart.states[0]) | _present(**self.declared, schemas=schemas)

    def state(self, state: State) -> Config:
        on = {event: [each for each in group if not each.defers] for event, group in state.on.items()}

        def take(event: str) -> Any:
            return _one_or_all(map(self.transition, on.pop(event, ())))

        def invoke(each: Invoke) -> Config:
            done, error = f"xstate.done.actor.{each.id}", f"xstate.error.actor.{each.id}"
            config = {"id": each.id, **self.actor(each)} | _present(onDone=take(done), onError=take(error))
            return config | ({"onSnapshot": take(f"xstate.snapshot.{each.id}") or {}} if each.is_watched else {})

        after: dict[str, list[Any]] = {}
        for timer in state.after:
            after.setdefault(str(self.delay(timer.delay)), []).extend(map(self.transition, on.pop(timer.key, ())))
        config = _present(
            id=self.own_id(state),
            type=state.kind if state.kind in ("parallel", "final", "history") else None,
            description=written_at(self.machine, state.place).get("description"),
            tags=sorted(state.tags),
            entry=self.actions(state.entry),
            exit=self.actions(state.exit),
            invoke=_one_or_all(map(invoke, state.invokes)),
            onDone=take(f"xstate.done.state.{state.id}") if state.children and state.parent is not None else None,
            on={event: take(event) for event in list(on) if on[event]},
            after={delay: _one_or_all(group) for delay, group in after.items()},
            always=list(map(self.transition, state.always)),
            defer=[event for event, group in state.on.items() if any(each.defers for each in group)],
            output=self.term(state.output),
        )
        if state.kind == "history":
            default = self.targets(state.initial) if state.initial else None
            return config | _present(history="deep" if state.deep else "shallow", target=default)
        children = (self.chart.states[index] for index in inside(state))
        states = {child.key: self.state(child) for child in children}
        return config | _present(initial=state.initial and self.initial(state.initial, states), states=states or None)

    def initial(self, transition: Transition, states: Config) -> Any:
        first, *others = (self.chart.states[index] for index in transition.targets)
        if others or first.parent != transition.source or first.key.startswith(("#", ".")) or "\\" in first.key:
            # XState 5 starts only in a child, by its key, so one is added that leads on at once.
            key = _unused("initial", states)
            states[key] = {"always": self.transition(transition)}
            return key
        return {"target": first.key, "actions": self.actions(transition.actions)} if transition.actions else first.key

    def own_id(self, state: State) -> str | None:
        if any("\\" in key for key in (self.chart.id, *state.path)) and state.path:
            return f"state {state.index}"  # the two libraries read a backslash in a path differently
        return None if state.id == ".".join((self.chart.id, *state.path)) else state.id

    def reference(self, state: State) -> str:
        id = self.own_id(state)
        parts = (id,) if id and "\\" not in id else (self.chart.id, *state.path)
        return "#" + ".".join(part.replace(".", "\\.") for part in parts)

    def targets(self, transition: Transition) -> Any:
        parent = self.chart.states[transition.source].parent
        states = (self.chart.states[index] for index in transition.targets)
        return _one_or_all(
            each.key if each.path and each.parent == parent and each.key.isidentifier() else self.reference(each)
            for each in states
        )

    def transition(self, transition: Transition) -> Config:
        return _present(
            target=self.targets(transition),
            guard=transition.guard and self.named_guard(transition.guard),
            actions=self.actions(transition.actions),
            reenter=transition.reenter or written_at(self.machine, transition.place).get("reenter"),
        )

    def term(self, term: Term | None) -> Any:
        match term:
            case model.Constant():
                return term.value
            case Expression() if self.is_table:
                tree = syntax.parse_expression(" ".join(term.text.strip().splitlines()))
                return {"@expr": ast.unparse(_Qualifier().visit(tree))}
            case Expression():
                return {"@expr": term.text}
            case model.Function():
                return {FUNCTION: term.name}
            case model.Fields():
                return {key: self.term(value) for key, value in term.fields}
            case model.Items():
                return list(map(self.term, term.items))
        return None

    def call(self, call: Call) -> Any:
        """XState has no arguments by position, so each gets a name: its own if it is a bare name."""
        params = self.term(call.params)
        if call.args:
            names = (wording(arg) if wording(arg).isidentifier() else f"arg{n}" for n, arg in enumerate(call.args, 1))
            params = dict(zip(names, map(self.term, call.args), strict=True)) | (params or {})
        return call.name if params is None else {"type": call.name, "params": params}

    def is_built_in(self, kind: str, call: Call) -> bool:
        return self.is_table and call.fallback is not None and (kind, call.name) not in self.shadowed

    def declare(self, kind: str, words: str, meaning: Any) -> str:
        name = printable(words)[:200]
        if not name[:1].isalpha() or name.isidentifier() or name.startswith(("xstate.", "P")):
            name = f"({name})"  # or it could be read as a function's name, a built-in or a duration
        if self.declared[kind].get(name) != meaning:
            name = _unused(name, self.declared[kind])
            self.declared[kind][name] = meaning
        return name

    def named_guard(self, guard: Guard) -> Any:
        if isinstance(guard, Call) and not self.is_built_in("guards", guard):
            return self.guard(guard)
        return self.declare("guards", wording(guard), self.guard(guard))

    def guard(self, guard: Guard) -> Any:
        match guard:
            case Call() if self.is_built_in("guards", guard):
                return self.guard(guard.fallback)
            case Call():
                if guard.fallback is not None and not self.is_table:
                    self.declared["guards"][guard.name] = self.guard(guard.fallback)
                return self.call(guard)
            case model.InState():
                state = self.chart.states[self.chart.references[guard.reference]]
                return {"type": "xstate.stateIn", "params": {"stateId": self.reference(state)}}
            case model.Logic():
                operands = list(map(self.guard, guard.operands))
                params = {"guard": operands[0]} if guard.operator == "not" else {"guards": operands}
                return {"type": f"xstate.{guard.operator}", "params": params}
            case model.Matches():
                tests = (f"{key!r} in event and event[{key!r}] == {value!r}" for key, value in guard.pattern.items())
                return {"@expr": " and ".join(tests) or "true"}
        return self.term(guard)

    def delay(self, delay: Delay) -> Any:
        if isinstance(delay, model.WrittenDelay) and ("delays", delay.name) in self.shadowed:
            return delay.name
        if isinstance(delay, model.Constant):
            return delay.value
        if not isinstance(delay, Call):
            return self.declare("delays", wording(delay), self.declared_delay(delay))
        if delay.fallback is not None:
            self.declared["delays"][delay.name] = self.declared_delay(delay.fallback)
        return delay.name

    def declared_delay(self, delay: Term | model.Deadline) -> Any:
        return {"at": self.term(delay.at)} if isinstance(delay, model.Deadline) else self.term(delay)

    def actor(self, invoke: Invoke) -> Config:
        return _present(
            src=invoke.src,
            retry=invoke.retry,
            concurrency=invoke.concurrency,
            failures="collect" if invoke.collect else None,
            settle=invoke.settle or None,
            systemId=invoke.system_id,
            autoForward=invoke.auto_forward or None,
        ) | {key: self.term(term) for key, term in (("input", invoke.input), ("each", invoke.each)) if term}

    def actions(self, actions: Iterable[Act]) -> list[Any]:
        written = []
        for action in actions:
            if isinstance(action, Call) and self.is_built_in("actions", action):
                written += self.actions(action.fallback)
            else:
                written.append(self.action(action))
        return written

    def action(self, action: Act) -> Any:
        match action:
            case Call():
                if action.fallback is not None and not self.is_table:
                    self.declared["actions"][action.name] = self.actions(action.fallback)
                call = self.call(action)
                return ({"type": call} if isinstance(call, str) else call) | _present(retry=action.retry)
            case model.Assign():
                type, params = "@xstate.assign", {"context": self.term(action.values)}
            case model.Post():
                type = "@xstate.raise" if action.to == "self" else "@perdure.send"
                to = {"self": None, "parent": "parent"}.get(action.to, {action.to: self.term(action.target)})
                delay = action.delay and self.delay(action.delay)
                params = _present(event=self.term(action.event), to=to, delay=delay, id=self.term(action.id))
                if action.keeps_place:
                    type, params["to"] = "xstate.sendTo", to if isinstance(to, dict) else f"#_{to or 'internal'}"
                if action.is_forward:
                    type = "xstate.forwardTo"
                    del params["event"]
            case model.Spawn():
                type = "@perdure.spawn"
                params = self.actor(action.actor) | _present(id=self.term(action.id), detached=action.detached or None)
                params |= _present(syncSnapshot=action.actor.is_watched or None)
            case model.Command():
                type = "@perdure.stop" if action.verb == "stop" else f"@xstate.{action.verb}"
                params = {{"emit": "event", "log": "args"}.get(action.verb, "id"): self.term(action.value)}
        return {"type": type, "params": params}


def _unused(name: str, taken: Config) -> str:
    return _unused(f"{name}'", taken) if name in taken else name
