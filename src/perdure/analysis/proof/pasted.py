"""A counterexample as the source of a test."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from perdure.analysis.moves import Step
from perdure.analysis.proof.story import Scene
from perdure.analysis.proof.world import Invariant
from perdure.chart.data import output_data
from perdure.chart.durations import milliseconds
from perdure.chart.retry import Retry
from perdure.core.calling import failure_data
from perdure.logs import one_line


class _Writer:
    def __init__(self) -> None:
        # The names that stand for what cannot be written out.
        self.names = {"machine": None}

    def name(self, name: str) -> str:
        self.names[name] = None
        return name

    def value(self, value: Any) -> str:
        match value:
            case Invariant():
                return value.source if isinstance(value.given, str) else self.name(value.source)
            case BaseException():
                error = failure_data(value)
                return f"perdure.Failure({error['message']!r}, {error['type']!r}, {error['data']!r})"
            case Retry(max_retries=retries, timeout=timeout):
                # A proof reads only these two.
                return f"perdure.Retry(max_retries={retries}, timeout={timeout and milliseconds(timeout)})"
            case list() | tuple():
                return f"[{', '.join(map(self.value, value))}]"
            case Mapping():
                return f"{{{', '.join(f'{key!r}: {self.value(each)}' for key, each in value.items())}}}"
        return repr(output_data(value, "sample"))

    def call(self, function: str, arguments: list[str], options: Mapping[str, Any]) -> str:
        keywords = [f"{key}={self.name(key) if key == 'deps' else self.value(it)}" for key, it in options.items()]
        return f"{function}({', '.join([*arguments, *keywords])})"

    def step(self, step: Step) -> str:
        arguments = [repr(step.kind), self.value(step.value), *([repr(step.actor)] if step.actor else [])]
        return self.call("Step", arguments, {"answers": step.answers} if step.answers else {})


def test_of(story: Sequence[Scene], chart: str, replaying: Mapping[str, Any], proving: Mapping[str, Any] | None) -> str:
    """The mappings are the keywords of `replay` and `prove`. Only a proof can show that a run is no longer stuck."""
    write = _Writer()
    body = ["steps = [", *(f"    {write.step(each.step)},  # {one_line(each.words)}" for each in story), "]"]
    body.append(write.call("replay", ["machine", "steps"], replaying))
    body += [] if proving is None else [f"assert {write.call('prove', ['machine'], proving)}"]
    name = re.sub("[^0-9A-Za-z]+", "_", chart).strip("_").lower()
    head = ["import perdure", f"from perdure.analysis import Step, {'' if proving is None else 'prove, '}replay", ""]
    head += [f"# Import or define: {', '.join(write.names)}", "", "", f"def test_{name}_counterexample():"]
    return "\n".join([*head, *(f"    {line}" for line in body)]) + "\n"
