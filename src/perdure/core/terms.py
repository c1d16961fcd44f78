"""Compiling the parts of a chart that give a value: data, guards and delays."""

from collections.abc import Callable, Mapping
from datetime import date
from types import CoroutineType
from typing import Any

from perdure.chart import expressions, model
from perdure.chart.data import kind_name
from perdure.chart.durations import instant, is_written_time, milliseconds
from perdure.chart.model import Call, Chart, Constant, Delay, Fields, Guard, Term
from perdure.chart.problems import Place, Problems
from perdure.chart.writing import as_event
from perdure.core.bindings import Absent, Bindings
from perdure.core.calling import Callee
from perdure.core.shortcuts import ContextCall
from perdure.core.step import Objection, Step
from perdure.errors import DataError, Refusal, TransitionError

Evaluate = Callable[[Step], Any]
# What checks a function's answer, and puts it in the form that is recorded.
Normalise = Callable[[Any, Step], Any]


def timing(value: Any) -> int | dict[str, Any]:
    """A delay as milliseconds, or as `{"at": moment}` where no moment means that the deadline is not set."""
    if isinstance(value, date):
        return {"at": instant(value)}
    if isinstance(value, Mapping) and list(value) == ["at"]:
        return {"at": None if value["at"] is None else instant(value["at"])}
    return milliseconds(value)


def with_params(params: Evaluate | None, inner: Evaluate) -> Evaluate:
    """Run what the chart declares under a name, with `params` in its scope."""
    if params is None:
        return inner

    def scoped(step: Step) -> Any:
        outer, step.params = step.params, params(step)
        result = inner(step)
        step.params = outer
        return result

    return scoped


def _truth(answer: Any, step: Step) -> bool:
    if isinstance(answer, Refusal):
        raise DataError("the guard returned a Refusal, which would count as true; raise it")
    return bool(answer)


def _refused(step: Step, call: Call, refusal: Refusal) -> Objection:
    """The journal has only that the guard was false, which is all that a replay needs."""
    if step.answers is not None:
        step.answers.append(False)
    return Objection(call, refusal)


def _all_of(tests: list[Evaluate], operands: tuple[Guard, ...]) -> Evaluate:
    pairs = list(zip(tests, map(Objection, operands), strict=True))

    def all_hold(step: Step) -> Any:
        for test, objection in pairs:
            if not (answer := test(step)):
                return objection.narrowed(answer)
        return True

    return all_hold


def _any_of(tests: list[Evaluate]) -> Evaluate:
    def any_holds(step: Step) -> Any:
        first_refusal: Any = False
        for test in tests:
            if answer := test(step):
                return True
            if first_refusal is False and answer.__class__ is Objection and answer.refusal is not None:
                first_refusal = answer
        return first_refusal

    return any_holds


class TermCompiler:
    def __init__(self, chart: Chart, bindings: Bindings, problems: Problems) -> None:
        self.chart = chart
        self.bindings = bindings
        self.problems = problems
        self.callees: dict[int, Callee] = {}
        # By kind and name: the names that have no function, and those whose function replaces the chart's own meaning.
        self.unbound: dict[tuple[str, str], Place] = {}
        self.shadowed: set[tuple[str, str]] = set()
        self.bound: dict[tuple[str, str], Place] = {}
        # Whether a transition can call a function of the user's.
        self.has_deciding_functions = False
        self.bare_names: set[str] = set()
        self.meanings: dict[int, Evaluate] = {}
        # The compiled values that are the answer of a function of the context alone.
        self.context_calls: dict[Evaluate, ContextCall] = {}

    def find(self, kind: str, name: str, place: Place, has_fallback: bool = False) -> Any:
        if has_fallback and self.bindings.shadowed is not None and (kind, name) not in self.bindings.shadowed:
            return None
        found = self.bindings.find(kind, name)
        if found is Absent or (found is None and not has_fallback):
            self.unbound.setdefault((kind, name), place)
        elif found is not None:
            self.bound.setdefault((kind, name), place)
        if found is not None and has_fallback:
            self.shadowed.add((kind, name))
        return found

    def callee(self, function: Any, call: Call, synchronous: bool = False) -> Callee | None:
        if function is None or function is Absent:
            return None
        if not (isinstance(function, Callee) or callable(function)):
            self.problems.add(call.place, f"{call.name!r} is bound to {kind_name(function)}, not to a function")
            return None
        callee = function if isinstance(function, Callee) else self.callees.get(id(function))
        callee = callee or self.callees.setdefault(id(function), Callee(function))
        self.has_deciding_functions |= synchronous
        if synchronous and callee.is_async:
            message = f"{call.name!r} is async, but guards, assignments and delays are synchronous"
            self.problems.add(call.place, message, "invoke it as an actor")
        if callee.is_generator:
            message = f"{call.name!r} is a generator, so calling it would not run it"
            self.problems.add(call.place, message, "use return in place of yield")
        count, keys = len(call.args), None
        match call.params:
            case None:
                keys = []
            case Fields(fields):
                keys = [key for key, _ in fields]
            case Constant(value):
                count, keys = (count, list(value)) if isinstance(value, dict) else (count + 1, [])
        if reason := callee.mismatch(count, keys):
            self.problems.add(call.place, f"the function for {call.name!r} cannot be called here: {reason}")
        return callee

    def meaning(self, fallback: Any, compile: Callable[[Any], Evaluate]) -> Evaluate:
        """A declared name is compiled once, however often it is used."""
        if id(fallback) not in self.meanings:
            self.meanings[id(fallback)] = compile(fallback)
        return self.meanings[id(fallback)]

    def recorded_call(self, function: Any, call: Call, normalise: Normalise | None = None) -> Evaluate:
        """A call of a user's function within a transition. Its answer is recorded, so a replay need not call it.

        Without `normalise` the answer is data, which is checked and copied.
        """
        callee = self.callee(function, call, synchronous=True)
        arguments, is_guard = self._arguments(call), normalise is _truth

        def recorded(answer: Any, step: Step) -> Any:
            if answer.__class__ is CoroutineType:
                answer.close()
                raise DataError(f"{call.name!r} is async, but guards, assignments and delays are synchronous")
            if not (is_guard and (answer is True or answer is False)):
                answer = normalise(answer, step) if normalise else step.check(answer, call.name)
            if step.answers is not None:
                step.answers.append(answer)
            return answer

        def ask(step: Step) -> Any:
            if step.replay is not None:
                try:
                    return step.replay(call.name)
                except (LookupError, StopIteration):
                    raise TransitionError(f"the journal has no answer for {call.name!r}") from None
            if callee is None:
                raise DataError(f"no function is bound to {call.name!r}")
            given = None if arguments is None else arguments(step)
            try:
                answer = callee.call_in(step) if given is None else callee.call(*given, step)
            except Refusal as refusal:
                if not is_guard:
                    raise
                return _refused(step, call, refusal)
            return recorded(answer, step)

        if callee is None or callee.of_context is None or arguments:
            return ask
        shortcut = ContextCall(callee.of_context, ask, recorded)
        if is_guard:
            return shortcut.as_guard(call)
        evaluate = shortcut.as_value()
        self.context_calls[evaluate] = shortcut
        return evaluate

    def _arguments(self, call: Call) -> Callable[[Step], tuple[list[Any], Any]] | None:
        """What gives the arguments that the chart has for a call, if it has any."""
        args, params = [self.term(argument) for argument in call.args], self.optional(call.params)
        if not (args or params):
            return None
        return lambda step: ([each(step) for each in args], params(step) if params else {})

    def optional(self, term: Term | None) -> Evaluate | None:
        return None if term is None else self.term(term)

    def term(self, term: Term, normalise: Normalise | None = None) -> Evaluate:
        match term:
            case Constant(value):
                return lambda step: value
            case model.Function(name, place):
                function = self.find("functions", name, place)
                return self.recorded_call(function, Call(name, place), normalise)
            case Fields(fields):
                pairs = [(key, self.term(member)) for key, member in fields]
                return lambda step: {key: member(step) for key, member in pairs}
            case model.Items(items):
                members = [self.term(item) for item in items]
                return lambda step: [member(step) for member in members]
        self.bare_names |= term.names
        return term.evaluate

    def data(self, term: Term | None, name: str) -> Evaluate:
        """A term whose value is kept, and so is checked and copied."""
        if term is None:
            return lambda step: None
        evaluate = self.term(term)
        return lambda step: step.check(evaluate(step), name)

    def event(self, term: Term) -> Evaluate:
        """As `data`, for an event. A function may give one as a model."""
        evaluate = self.term(term, lambda answer, step: step.check(as_event(answer), "event"))
        return lambda step: step.check(evaluate(step), "event")

    def reading_of_input(self, term: Term) -> Evaluate:
        """Whether a term reads the input. For a function its signature says so, which is recorded like an answer."""
        parts = list(model.leaves(term))
        reads = any(isinstance(part, expressions.Expression) and "input" in part.reads for part in parts)
        functions = [part for part in parts if isinstance(part, model.Function)]
        if reads or not functions:
            return lambda step: reads
        calls = [Call(each.name, each.place) for each in functions]
        callees = [self.callee(self.find("functions", call.name, call.place), call) for call in calls]
        asks = any(callee and "input" in callee.filled for callee in callees)
        return self.recorded_call(lambda: asks, calls[0], lambda answer, step: answer)

    def guard(self, guard: Guard) -> Evaluate:
        """The answer counts by its truth. A false one may be an `Objection`, which says why."""
        match guard:
            case model.InState(reference):
                index = self.chart.references[reference]
                return lambda step: index in step.configuration.active
            case model.Logic(operator, operands):
                tests = [self.guard(operand) for operand in operands]
                if operator == "or":
                    return _any_of(tests)
                all_hold = _all_of(tests, operands)
                return all_hold if operator == "and" else lambda step: not all_hold(step)
            case model.Matches(pattern):
                return lambda step: all(key in step.event and step.event[key] == pattern[key] for key in pattern)
            case Call():
                function = self.find("guards", guard.name, guard.place, guard.fallback is not None)
                if function is None and guard.fallback is not None:
                    return with_params(self.optional(guard.params), self.meaning(guard.fallback, self.guard))
                return self.recorded_call(function, guard, _truth)
        return self.term(guard, _truth)

    def delay(self, delay: Delay) -> Evaluate:
        match delay:
            case Call():
                bound = self.find("delays", delay.name, delay.place, delay.fallback is not None)
                if bound is None and delay.fallback is not None:
                    return self.meaning(delay.fallback, self.delay)
                return self.recorded_call(
                    self._delay_function(bound, delay), delay, lambda answer, step: timing(answer)
                )
            case model.Deadline(at):
                moment = self.term(at, lambda answer, step: None if answer is None else instant(answer))
                return lambda step: timing({"at": moment(step)})
            case model.WrittenDelay(_, name, place) if self.find("delays", name, place, True) is not None:
                return self.delay(Call(name, place))
            case model.WrittenDelay(place=place, fault=str(fault)):
                self.problems.add(place, fault)
                return lambda step: 0
            case Constant(value):
                return lambda step: value
        evaluate = self.term(delay, lambda answer, step: timing(answer))
        return lambda step: timing(evaluate(step))

    def _delay_function(self, bound: Any, call: Call) -> Any:
        """A delay given as a value may change with the code, so it is recorded like a function's answer."""
        if bound is None or isinstance(bound, Callee) or callable(bound):
            return bound
        try:
            at = bound.get("at") if isinstance(bound, dict) else None
            at = at.get("@expr") if isinstance(at, dict) else at
            if isinstance(at, str) and not is_written_time(at):
                evaluate = expressions.parse(at).evaluate
                return lambda context, event, input, now: {"at": evaluate(_Scope(context, event, input, now))}
            value = timing(bound)
        except DataError as error:
            self.problems.add(call.place, f"the delay {call.name!r}: {error}")
            return None
        return lambda: value


class _Scope(expressions.Scope):
    def __init__(self, context: Any, event: Any, input: Any, now: int) -> None:
        self.context, self.event, self.input, self.now = context, event, input, now
