"""All that a chart reads, assigns and raises, each with its place and the event that is current there."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from perdure.analysis.reach import Reach
from perdure.analysis.shapes import fields_of
from perdure.analysis.tree import transitions_of
from perdure.chart import model
from perdure.chart.expressions import Expression
from perdure.chart.model import Term
from perdure.chart.problems import Place


@dataclass(frozen=True, slots=True)
class Site:
    """`event` is `None` where several may be current. `assigns` is the field being set, and `each` a fan-out's list."""

    place: Place
    event: str | None = None
    assigns: str | None = None
    each: Term | None = None


@dataclass(frozen=True, slots=True)
class Posted:
    """An event that the chart makes. Its `type` is `None` if that is computed."""

    type: str | None
    event: Term
    place: Place
    # The kind of its receiver, or `None` if it is emitted.
    to: str | None

    @property
    def is_raised(self) -> bool:
        return self.to == "self"


class Usage:
    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.expressions: list[tuple[Expression, Site]] = []
        self.patterns: list[tuple[model.Matches, Site]] = []
        self.assignments: list[model.Assign] = []
        self.posted: list[Posted] = []
        self.sends: list[model.Post] = []
        self.spawns: list[model.Spawn] = []
        self.actors: dict[str, list[model.Invoke]] = {}
        self._expanded: set[tuple[int, str | None]] = set()
        self._visit(reach.chart.context, Site(("context",), "xstate.init"))
        self._visit_all((reach.chart.tenant, reach.chart.priority, *reach.chart.correlation_keys.values()), Site(()))
        self._visit_all((field.value for field in reach.chart.index.values()), Site(()))
        for state in reach.states:
            delays = [timer.delay for timer in state.after]
            initial = state.initial.actions if state.initial else ()
            self._visit_all((*state.entry, *state.exit, *initial, *state.invokes, *delays, state.output), Site(()))
            for transition in transitions_of(state):
                self._visit_all((transition.guard, *transition.actions), Site(transition.place, transition.event))

    def _visit_all(self, parts: Iterable[Any], site: Site) -> None:
        for part in parts:
            self._visit(part, site)

    def _visit(self, part: Any, site: Site) -> None:
        site = replace(site, place=getattr(part, "place", None) or site.place)
        match part:
            case Expression():
                self.expressions.append((part, site))
            case model.Matches():
                self.patterns.append((part, site))
            case model.Fields() | model.Items():
                self._visit_all(model.leaves(part), site)
            case model.Logic():
                self._visit_all(part.operands, site)
            case model.Deadline():
                self._visit(part.at, site)
            case model.Call():
                self._call(part, site)
            case model.Assign():
                self.assignments.append(part)
                fields = fields_of(part.values)
                for key, value in [(None, part.values)] if fields is None else fields.items():
                    self._visit(value, replace(site, assigns=key))
            case model.Invoke():
                self.actors.setdefault(part.id, []).append(part)
                self._visit(part.each, site)
                self._visit(part.input, replace(site, each=part.each))
            case model.Spawn():
                self.spawns.append(part)
                self._visit_all((part.actor, part.id), site)
            case model.Post():
                self.sends.append(part)
                self.posted.append(Posted(_type_of(part.event), part.event, part.place, part.to))
                self._visit_all((part.event, part.target, part.delay, part.id), site)
            case model.Command():
                if part.verb == "emit":
                    self.posted.append(Posted(_type_of(part.value), part.value, part.place, None))
                self._visit(part.value, site)

    def _call(self, call: model.Call, site: Site) -> None:
        is_action = isinstance(call.fallback, tuple)
        kinds = ("actions",) if is_action else ("guards", "delays")
        meaning = call.fallback if all(self.reach.meaning(kind, call) is not None for kind in kinds) else None
        # A table's built-in has the call's arguments in its own terms.
        if not (is_action and meaning and meaning[0].place == call.place):
            self._visit_all((*call.args, call.params), site)
        if meaning is not None and (id(meaning), site.event) not in self._expanded:
            self._expanded.add((id(meaning), site.event))
            self._visit_all(meaning if is_action else [meaning], site)


def _type_of(event: Term) -> str | None:
    type = (fields_of(event) or {}).get("type")
    # A table writes its text as an expression.
    written = getattr(type.tree(), "value", None) if isinstance(type, Expression) else getattr(type, "value", None)
    return written if isinstance(written, str) else None
