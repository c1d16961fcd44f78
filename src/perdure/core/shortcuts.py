"""Fast paths for the commonest function in a transition, which takes only `context`.

Each does what the `general` form of its call does, and leaves to that a step that records or replays answers. They
inline the usual cases of `copy` and of checking an answer, since in so short a transition calls cost most. They
take about a third off its time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from gc import is_tracked
from typing import Any

from perdure.chart.data import SMALL, copy
from perdure.chart.model import Call
from perdure.core.step import Objection, Step
from perdure.errors import Refusal


@dataclass(frozen=True, slots=True)
class ContextCall:
    """A call of such a function. `checked` takes its answer as `general` would."""

    function: Callable[[Any], Any]
    general: Callable[[Step], Any]
    checked: Callable[[Any, Step], Any]

    def as_guard(self, call: Call) -> Callable[[Step], Any]:
        function, general, checked = self.function, self.general, self.checked

        def holds(step: Step) -> Any:
            if step.answers is not None:
                return general(step)
            context = step.context
            try:
                answer = function(copy(context) if is_tracked(context) else context.copy())
            except Refusal as refusal:
                return Objection(call, refusal)
            return answer if answer is True or answer is False else checked(answer, step)

        return holds

    def as_value(self) -> Callable[[Step], Any]:
        """A `Refusal` is the answer only of a guard, so here it is an error like any other."""
        function, general, checked = self.function, self.general, self.checked
        return lambda step: checked(function(copy(step.context)), step) if step.answers is None else general(step)

    def as_assignment(self, key: str, name: str, general: Callable[[Step], None]) -> Callable[[Step], None]:
        """The assignment of its answer to one field, which errors call `name`. `general` is its general form."""
        function, checked = self.function, self.checked

        def assign(step: Step) -> None:
            if step.answers is not None:
                return general(step)
            context = step.context
            answer = function(copy(context) if is_tracked(context) else context.copy())
            if not (answer.__class__ is int and -SMALL < answer < SMALL):
                answer = step.check(checked(answer, step), name)
            context = context.copy()
            context[key] = answer
            step.context = context

        return assign
