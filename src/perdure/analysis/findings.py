"""What an analysis reports, and silencing a warning in place with `meta: {noqa: rule}`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from perdure.analysis.tree import transitions_of, written_at
from perdure.chart.problems import Place, choices, is_within
from perdure.core.machine import Machine
from perdure.errors import Problem, path_text

Severity = Literal["error", "warning"]
Rule = Literal[
    "invalid",
    "unbound",
    "eventless-loop",
    "unreachable",
    "dead-end",
    "never-taken",
    "no-error-path",
    "restarts-regions",
    "beaten-timer",
    "unknown-field",
    "unknown-event",
    "no-receiver",
    "code-as-text",
    "javascript",
    "xstate-4",
    "unused-noqa",
    "untested",
]
# The rules that `check` applies to a chart that loads.
_CHECKED_RULES = tuple(rule for rule in get_args(Rule) if rule not in ("invalid", "unused-noqa", "untested"))


@dataclass(frozen=True, slots=True)
class Finding(Problem):
    """A fault that an analysis found. It has the `message`, `path`, `file`, `line` and `fix` of a `Problem`.

    Attributes:
        severity: `error` or `warning`.
        rule: The name of the rule that found it, such as `unreachable`.
    """

    severity: Severity = field(kw_only=True)
    rule: Rule = field(kw_only=True)


def finding(
    machine: Machine, rule: Rule, place: Place, message: str, fix: str, severity: Severity = "warning"
) -> Finding:
    file, line = machine.origin.anew(machine.id).origin_of(place)
    return Finding(message, path_text(place), file, line, fix, severity=severity, rule=rule)


def as_error(problem: Problem, rule: Rule) -> Finding:
    return Finding(**asdict(problem), severity="error", rule=rule)


def _silencings(machine: Machine) -> Iterator[tuple[Place, Any]]:
    for state in machine.chart.states:
        transitions = filter(None, (state.initial, *transitions_of(state)))
        for place in (state.place, *(each.place for each in state.invokes), *(each.place for each in transitions)):
            if "noqa" in (meta := written_at(machine, (*place, "meta"))):
                yield place, meta["noqa"]


def _covers(place: Place, found: Finding) -> bool:
    """A fault of an event's name is that of each transition in the list under it."""
    is_listed = place[-3:-2] == ("on",) and isinstance(place[-1], int)
    return is_within(found.path, path_text(place)) or (is_listed and found.path == path_text(place[:-1]))


def silenced(machines: Sequence[Machine], findings: list[Finding], skipped: Collection[str]) -> list[Finding]:
    """The findings that are left of one document's, and the faults of its silencings.

    The rules in `skipped` were not checked in full, so a silencing of one may be needed although it silences nothing.
    """
    hidden: set[Finding] = set()
    faults = []
    for place, value in dict(each for machine in machines for each in _silencings(machine)).items():
        for rule in value if isinstance(value, list) and value else [value]:
            found = [it for it in findings if it.rule == rule and it.severity == "warning" and _covers(place, it)]
            hidden.update(found)
            if rule not in _CHECKED_RULES:
                message, fix = f"{rule!r:.60} is not the name of a rule", choices(str(rule), _CHECKED_RULES) or ""
            elif not found and rule not in skipped:
                message, fix = f"there is no {rule!r} warning to silence here", "remove it"
            else:
                continue
            faults.append(finding(machines[0], "unused-noqa", (*place, "meta", "noqa"), message, fix))
    return [each for each in findings if each not in hidden] + faults
