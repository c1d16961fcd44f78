"""What an analysis reports."""

from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from perdure.chart.problems import Place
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
    "unused-noqa",
    "untested",
]
# The rules that `check` applies to a chart that loads.
CHECKED_RULES = tuple(rule for rule in get_args(Rule) if rule not in ("invalid", "unused-noqa", "untested"))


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
