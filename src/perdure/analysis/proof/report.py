"""What a proof says."""

from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.analysis.moves import Path, Step
from perdure.analysis.proof import story
from perdure.analysis.proof.model import Model
from perdure.analysis.proof.replay import ProofPath, replay
from perdure.analysis.proof.search import Counterexample, Search
from perdure.analysis.proof.states import State
from perdure.analysis.proof.waits import ROOT
from perdure.analysis.tree import family
from perdure.core.calling import failure_data
from perdure.logs import one_line


@dataclass(frozen=True, slots=True)
class Proof:
    """What `prove` found. As text it is the whole report.

    Attributes:
        verdict: `holds`, `fails`, or `incomplete` if the search met a bound first.
        reason: One sentence: what fails, what holds, or which bound was met and what kept growing.
        states: How many distinct states the search reached.
        assumptions: The samples and the assumptions that the verdict is for, each as a sentence.
        path: If it fails, a shortest counterexample. Its `replay` takes the steps on a simulator.
        story: If it fails, a sentence for each step.
        diagram: If it fails, the story as a Mermaid sequence diagram.
        test: If it fails, the source of a pytest test that fails until the chart, `machine` there, is mended.
    """

    verdict: Literal["holds", "fails", "incomplete"]
    reason: str
    states: int
    assumptions: list[str]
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
        return "\n".join(
            [head, f"It explored {self.states:,} states, given that:", *(f"  - {it}" for it in self.assumptions)]
        )

    def __repr__(self) -> str:
        return f"<Proof {self}>"


def assumptions(search: Search, calls: list[str] | None) -> list[str]:
    model, found = search.model, list[str]()
    for machine in family(model.guards.machine):
        events = ", ".join(str(Step("send", sample)) for sample, _ in model.samples.events[machine])
        found.append(
            f"{machine.id} gets {f'only these events from outside: {events}' if events else 'no event from outside'}"
        )
        invokes = [(it.id, it.src) for state in machine.chart.states for it in state.invokes]
        ends: dict[str, dict[str, None]] = {}
        for id, src in (
            *((src, src) for src in machine.program.compiled.actors if src not in dict(invokes).values()),
            *invokes,
        ):
            if not machine.child(src):
                ends.setdefault(src, {}).update(
                    dict.fromkeys(map(_result, model.samples.results(machine, id, {"src": src})))
                )
        found += [f"{src} {' or '.join(each)}" for src, each in ends.items()]
    if model.start.input is not None:
        found.append(f"the input is{story.data(model.start.input)[5:] or ' {}'}")
    found.append("guards and assignments depend only on their arguments, and timers fire on time")
    found.append("every action succeeds in the end, and no operator skips, edits or rolls back")
    if search.keeps_calls:
        found.append("a function takes effect once for its idempotency key, and not in an attempt that raises")
    found += (
        [f"world.calls lists only {', '.join(calls) or 'nothing'}"] if calls is not None and search.keeps_calls else []
    )
    found += [f"the guards {', '.join(model.guards.names)} may give either answer"] if model.guards.names else []
    if model.has_held_back:
        found.append(f"an event or effect is not repeated while {model.repeats} like it are still deferred or queued")
    if model.reads_clock:
        found.append("where the chart reads the clock, only a step's earliest and latest times matter")
    if search.within and search.has_left_out:
        found.append(f"a run is followed only while {search.within.name} is true")
    return list(map(one_line, found))


def _result(step: Step) -> str:
    if step.kind == "resolve":
        return f"ends{story.data(step.value)}"
    return "fails" if (type := failure_data(step.value)["type"]) == "Failure" else f"fails with {type}"


def _reason(found: Counterexample) -> str:
    last = found.moves[-1]
    if last.state is None:
        return f"a step raises: {last.error}"
    return found.fault or _waiting(last.state, list(found.stuck))


def _waiting(state: State, stuck: list[str]) -> str:
    places = "; ".join(story.where(each) for each in state.instances if each.snapshot.status == "active")
    if children := [path for path in stuck if path != ROOT]:
        return f"{' and '.join(children)} can never end, and {'are' if children[1:] else 'is'} waited for: {places}"
    return f"no end can be reached any more: {places}"


def failure(search: Search, found: Counterexample, options: dict[str, Any], proving: str) -> Proof:
    """`options` are the keywords for `replay`, and `proving` is the source of the call of `prove`."""
    model: Model = search.model
    scenes, reason, start = story.scenes(found.moves), one_line(_reason(found)), model.start
    steps, options = tuple(each.step for each in scenes), {**options, "answers": dict(found.moves[0].step.answers)}
    options = {
        name: value for name, value in options.items() if value or (name in ("calls", "input") and value is not None)
    }
    simulator = replay(start.machine, steps[:-1] if found.moves[-1].error else steps, deps=start.deps, **options)
    path = ProofPath(simulator.snapshot, simulator.now, start, None, steps, options)
    source = {name: f"perdure.{value!r}" if name == "retry" else repr(value) for name, value in options.items()}
    source |= {"deps": "deps"} if start.deps is not None else {}
    source |= {"always": f"[{found.invariant.source}]"} if found.invariant else {}
    test = story.test(scenes, start.machine.id, source, f"assert {proving}" if found.stuck else None)
    diagram, sentences = story.diagram(scenes, start.machine.id, reason), [each.sentence for each in scenes]
    return Proof(
        "fails", reason, len(search.known), assumptions(search, options.get("calls")), path, sentences, diagram, test
    )
