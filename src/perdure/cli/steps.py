"""The input and the steps of a simulation, as people write them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from perdure.analysis.samples import input_or_sample
from perdure.chart.data import brief
from perdure.chart.durations import milliseconds
from perdure.cli import output
from perdure.cli.inputs import json_values, located, name_of, parse_event, parse_json, read_text
from perdure.cli.text import data
from perdure.core.machine import Machine
from perdure.errors import DataError, Failure
from perdure.testing import Simulator

_VERBS = {"advance": "advance 1h", "resolve": "resolve ACTOR", "reject": "reject ACTOR"}
# A verb that is followed by an object is an event with that name.
_VERB_STEP = re.compile(r'(advance|resolve|reject)\s+(?=[^\s{])(("[^"]*"|\S+)\s*(.*))', re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Step:
    text: str
    take: Callable[[Simulator], object]


def parse_step(written: str) -> Step:
    text = written.strip()
    parts = _VERB_STEP.fullmatch(text)
    if parts is None:
        return _event_step(text)
    verb, actor, rest = parts[1].lower(), parts[3].strip('"'), parts[4]
    if verb == "advance":
        duration = milliseconds(parts[2])
        return Step(text, lambda simulator: simulator.advance(duration))
    if verb == "resolve":
        result = parse_json(rest) if rest else None
        return Step(text, lambda simulator: simulator.resolve(actor, result))
    failure = _failure(rest)
    return Step(text, lambda simulator: simulator.reject(actor, failure))


def _event_step(text: str) -> Step:
    event = parse_event(text)

    def send(simulator: Simulator) -> None:
        if text in _VERBS and text not in simulator.snapshot.accepts:
            raise DataError(f"write the step as one argument, such as {_VERBS[text]!r}, or the event as '\"{text}\"'")
        simulator.send(event)

    return Step(text, send)


def _failure(text: str) -> Failure:
    if not text.startswith("{"):
        return Failure(text or "rejected")
    error = parse_json(text)
    for key, value in error.items():
        if key != "data" and not (key in ("type", "message") and isinstance(value, str)):
            raise DataError(
                f"a failure has text as its 'type' and 'message', and any 'data'; {brief(key)} does not fit"
            )
    return Failure(error.get("message", "rejected"), error.get("type"), error.get("data"))


def read_steps(file: BinaryIO) -> list[Step]:
    """One step on each line, with `#` before a comment line; or a JSON list of steps and events."""
    text, name = read_text(file), name_of(file)
    if text.lstrip().startswith("["):
        entries = [(place, each if isinstance(each, str) else data(each)) for place, each in json_values(text, name)]
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        entries = [(f"{name}:{number}", line) for number, line in lines if line and not line.startswith("#")]
    steps = []
    for place, entry in entries:
        with located(place):
            steps.append(parse_step(entry))
    return steps


def sample_input(machine: Machine, given: Any) -> Any:
    """The input for a run that is only a trial. If it has to be made up, the user is told."""
    input = input_or_sample(machine, given)
    if input is not given:
        output.note(f"No --input was given, so it is {data(input)}")
    return input
