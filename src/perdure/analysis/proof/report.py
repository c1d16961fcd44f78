"""What a proof says."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.analysis.moves import Path, Step
from perdure.analysis.proof import story
from perdure.analysis.proof.choices import MAX_ROUNDS
from perdure.analysis.proof.model import Model
from perdure.analysis.proof.pasted import test_of
from perdure.analysis.proof.replay import ProofPath, replay
from perdure.analysis.proof.search import Counterexample, Search
from perdure.analysis.proof.states import State
from perdure.analysis.proof.waits import ROOT
from perdure.analysis.tree import family, name
from perdure.chart.model import State as ChartState
from perdure.core.calling import failure_data
from perdure.core.machine import Machine
from perdure.errors import DataError, TransitionError
from perdure.logs import one_line


@dataclass(frozen=True, slots=True)
class Proof:
    """What `prove` found. As text it is the whole report.

    Attributes:
        verdict: `holds`, `fails`, or `incomplete` if the search met a bound first.
        reason: One sentence: what fails, what holds, or which bound was met and what kept growing.
        states: How many distinct states the search reached.
        assumptions: The samples and the assumptions that the verdict is for, each as a sentence.
        unreached: Unless it fails, the states in which no run came to rest. They may need a sample.
        path: If it fails, a shortest counterexample. Its `replay` takes the steps on a simulator.
        story: If it fails, a sentence for each step.
        diagram: If it fails, the story as a Mermaid sequence diagram.
        test: If it fails, the source of a pytest test that fails until the chart, `machine` there, is mended.
    """

    verdict: Literal["holds", "fails", "incomplete"]
    reason: str
    states: int
    assumptions: list[str]
    unreached: list[str] = field(default_factory=list)
    path: Path | None = None
    story: list[str] = field(default_factory=list)
    diagram: str | None = None
    test: str | None = None

    def __bool__(self) -> bool:
        """Whether it holds, so that `assert prove(...)` cannot pass by mistake."""
        return self.verdict == "holds"

    def __str__(self) -> str:
        steps = [f"  {number}. {sentence}" for number, sentence in enumerate(self.story, 1)]
        head = f"{self.verdict}: {self.reason}"
        if self.verdict == "fails":
            return "\n".join([head, *(steps or ["  That is so from the start."])])
        lines = [head, f"It explored {self.states:,} states, given that:", *(f"  - {it}" for it in self.assumptions)]
        return "\n".join([*lines, *([f"No run reached: {', '.join(self.unreached)}"] if self.unreached else [])])

    def __repr__(self) -> str:
        return f"<Proof {self}>"


def _samples(model: Model, machine: Machine) -> Iterator[str]:
    events = ", ".join(str(Step("send", sample)) for sample, _ in model.samples.events[machine])
    yield f"{machine.id} gets " + (f"only these events from outside: {events}" if events else "no event from outside")
    invokes = [it for state in machine.chart.states for it in state.invokes]
    for src in (each for each in machine.program.compiled.actors if not machine.child(each)):
        ids = [each.id for each in invokes if each.src == src] or [src]
        results = (_result(step) for id in ids for step in model.samples.results(machine, id, {"src": src}))
        yield f"{src} {' or '.join(dict.fromkeys(results))}"


def _assumptions(search: Search, calls: list[str] | None) -> Iterator[str]:
    model = search.model
    for machine in family(model.guards.machine):
        yield from _samples(model, machine)
    if model.start.input is not None:
        yield f"the input is {json.dumps(model.start.input, ensure_ascii=False)}"
    yield "guards and assignments depend only on their arguments, and events and timers are applied on time"
    yield "every action succeeds in the end, and no operator skips, edits or rolls back"
    if "calls" in model.tracked:
        yield "a function takes effect once for its idempotency key, and not in an attempt that raises"
        yield from [] if calls is None else [f"world.calls lists only {', '.join(calls) or 'nothing'}"]
    if model.guards.names:
        yield f"{', '.join(model.guards.names)} may give either answer, in loops of up to {MAX_ROUNDS} rounds"
    if model.has_held_back:
        yield f"an event or effect is not repeated while {model.repeats} like it are still deferred or queued"
    if model.reads_clock:
        yield "a step that goes one way at two times goes that way in between, and stores the first or the last"
        yield from [] if model.until is None else [f"a run is followed only for {story.length(model.until)}"]
    if search.bounds.within and search.has_left_out:
        yield f"a run is followed only while {search.bounds.within.name} is true"


def _can_rest_in(state: ChartState) -> bool:
    return not state.always and state.kind not in ("history", "choice") and (state.kind != "final" or not state.parent)


def without_failure(search: Search, verdict: Literal["holds", "incomplete"], reason: str, calls: Any) -> Proof:
    reached = {(each.chart.id, state.index) for each in search.configurations for state in each.states}
    root, *children = family(search.model.guards.machine)
    unreached = [
        one_line(name(state) + ("" if it is root else f" of {it.id}"))
        for it in (root, *children)
        for state in it.chart.states[1:]
        if (it.id, state.index) not in reached and _can_rest_in(state)
    ]
    return Proof(verdict, reason, len(search.known), list(map(one_line, _assumptions(search, calls))), unreached)


def _result(step: Step) -> str:
    if step.kind == "resolve":
        return f"ends{story.data(step.value)}"
    return "fails" if (type := failure_data(step.value)["type"]) == "Failure" else f"fails with {type}"


def reason_of(found: Counterexample) -> str:
    last = found.moves[-1]
    if last.state is None:
        may_lack_sample = last.step.kind in ("send", "resolve") and "event" in str(last.error).partition(" (event")[0]
        return f"a step raises: {last.error}" + ("; if its sample lacks data, give your own" if may_lack_sample else "")
    return found.fault or _waiting(last.state, list(found.stuck))


def _waiting(state: State, stuck: list[str]) -> str:
    places = "; ".join(story.where(each) for each in state.instances if each.snapshot.status == "active")
    if children := [path for path in stuck if path != ROOT]:
        return f"{' and '.join(children)} can never end, and {'are' if children[1:] else 'is'} waited for: {places}"
    return f"no end can be reached any more: {places}"


def _for_replay(model: Model, found: Counterexample, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are the keywords that `prove` was given."""
    chosen = {key: options[key] for key in ("input", "now", "deps", "retry", "calls") if key in options}
    chosen |= {} if "calls" in model.tracked else {"calls": []}
    chosen |= {"holds_actions": True} if "is_idle" in model.tracked else {}
    return chosen | ({"answers": answers} if (answers := found.moves[0].step.answers) else {})


def happens(model: Model, options: Mapping[str, Any], found: Counterexample) -> bool:
    """Whether the simulator shows the same fault, with a time of its own for each step."""
    steps, last = [each.step for each in story.scenes(found.moves)], found.moves[-1].state
    always = [found.invariant.given] if found.invariant else []
    try:
        simulator = replay(model.start.machine, steps, always=always, **_for_replay(model, found, options))
    except (AssertionError, TransitionError, DataError) as error:
        return isinstance(error, AssertionError) or last is None
    return bool(found.stuck and last and simulator.snapshot.state == last.instances[0].snapshot.state)


def failure(search: Search, found: Counterexample, options: Mapping[str, Any]) -> Proof:
    start, replaying = search.model.start, _for_replay(search.model, found, options)
    scenes, reason = story.scenes(found.moves), one_line(reason_of(found))
    steps = tuple(each.step for each in scenes)
    simulator = replay(start.machine, steps[:-1] if found.moves[-1].error else steps, **replaying)
    always = {"always": [found.invariant]} if found.invariant else {}
    return Proof(
        "fails",
        reason,
        len(search.known),
        list(map(one_line, _assumptions(search, options.get("calls")))),
        path=ProofPath(simulator.snapshot, simulator.now, start, None, steps, replaying),
        story=[each.sentence for each in scenes],
        diagram=story.diagram(scenes, start.machine.id, reason),
        test=test_of(scenes, start.machine.id, replaying | always, options if found.stuck else None),
    )
