"""Invokes, fan-outs, children and messages in a typed chart, on the engine."""

from dataclasses import dataclass, field
from decimal import Decimal

import pytest

import perdure
from perdure.testing import Simulator


@dataclass
class Log:
    amounts: list[Decimal] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


@dataclass
class Note:
    text: str


class Declined(perdure.Failure):
    def __init__(self, code):
        super().__init__(f"declined with {code}", data={"code": code})


class Stolen(Declined): ...


def chart_of(id="job"):
    chart = perdure.Chart(id, Log)
    return chart, chart.state("working"), chart.final("finished", output=lambda log: log)


def write(log, note: Note):
    log.lines.append(note.text)


def result(engines, chart, input=None):
    engine = engines(chart)
    engine.start(chart, "it", input)
    engine.work(until_idle=True)
    return engine.result("it", timeout=0)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (Declined(51), "Declined 51"),
        (Stolen(43), "Stolen 43"),
        (perdure.Failure("no", "limit"), "limit: no"),
        (ConnectionResetError("down"), "network: down"),
        (KeyError("x"), "other: KeyError"),
    ],
)
def test_a_failure_goes_to_the_first_handler_for_its_class_or_type(engines, error, line):
    chart, working, finished = chart_of()

    @working.invoke(retry=False)
    def charge(log):
        raise error

    @charge.error(Declined, to=finished)
    def declined(log, failure: Declined):
        assert isinstance(failure, Declined)
        log.lines.append(f"{failure.type} {failure.data['code']}")

    charge.error("limit", to=finished, when=lambda log, it: False)
    charge.error(OSError, to=finished).update(lambda log, it: log.lines.append(f"network: {it.message}"))
    chart.error("limit", to=finished).update(lambda log, it: log.lines.append(f"limit: {it.message}"))
    chart.error(to=finished).update(lambda log, it: log.lines.append(f"other: {it.type}"))
    assert result(engines, chart)["lines"] == [line]


def test_a_fan_out_can_collect_outputs_and_failures(engines):
    chart, working, finished = chart_of()

    @working.invoke_each(lambda log: (it for it in log.amounts), concurrency=1, retry=False)
    async def halve(log, amount: Decimal) -> tuple[Decimal, int]:
        if not amount:
            raise Declined(1)
        return amount / 2, 2

    @halve.collect(to=finished)
    def keep(log, results):
        log.lines = [it.type if isinstance(it, perdure.Failure) else repr(it) for it in results]

    assert result(engines, chart, Log([Decimal(3), Decimal(0)]))["lines"] == ["(Decimal('1.5'), 2)", "Declined"]


def test_children_get_models_exchange_events_and_give_their_output(engines):
    child, listening, told = chart_of("child")
    listening.on(Note, to=told).update(write).send_parent(lambda log, note: Note(f"heard {note.text}"))
    parent, working, finished = chart_of("parent")
    helper = working.invoke_child(child, input=lambda log: Log(amounts=log.amounts), id="helper")
    working.entry.send_child(helper.id, Note("hello"))
    working.on(Note).update(write)

    @helper.done(to=finished)
    def merge(log, output: Log):
        log.lines += [*output.lines, repr(output.amounts[0])]

    assert result(engines, parent, Log([Decimal("0.10")]))["lines"] == ["heard hello", "hello", "Decimal('0.10')"]


def test_there_can_be_a_child_for_each_input(engines):
    child, doubling, doubled = chart_of("child")
    doubling.always(to=doubled).update(lambda log: log.amounts.append(log.amounts[0] * 2))
    parent, working, finished = chart_of("parent")

    @working.invoke_children(child, each=lambda log: [Log([it]) for it in log.amounts]).done(to=finished)
    def gather(log, outputs: list[Log]):
        log.amounts = [each.amounts[1] for each in outputs]

    assert result(engines, parent, Log([Decimal(1), Decimal("2.5")]))["amounts"] == ["2", "5.0"]


def test_a_spawned_function_outlasts_its_state_and_a_stopped_one_gives_nothing(engines):
    chart, working, finished = chart_of()
    idle = chart.state("idle")

    def greet(log, input: Note) -> Note:
        return Note(input.text.upper())

    working.entry.spawn(greet, id="unwanted", input=lambda log: Note("no")).stop("unwanted")
    working.always(to=idle).spawn(greet, id="wanted", input=lambda log: Note("yes"))
    idle.on_spawned(to=finished).update(write)
    assert result(engines, chart)["lines"] == ["YES"]


def test_events_are_raised_cancelled_deferred_emitted_logged_and_sent(caplog):
    chart, working, finished = chart_of()
    ready = chart.state("ready")
    working.defer(Note)
    working.entry.raise_event("GO", after="1h").raise_event("END", after=lambda log: "2h", id="end")
    working.on("GO", to=ready).cancel("end").log(lambda log: f"{len(log.lines)} lines")
    ready.on(Note).update(write).emit(lambda log, note: note).send(lambda log: "other", Note("copy"))
    chart.on("END", to=finished)
    simulator = Simulator(chart)
    assert simulator.send(Note("early")).context["lines"] == []
    with caplog.at_level("INFO", "perdure"):
        assert (simulator.advance("3h").state, caplog.messages) == ("ready", ["0 lines"])
    assert simulator.emitted == [{"type": "Note", "text": "early"}]
    assert [(each.target, each.event) for each in simulator.sent] == [("other", {"type": "Note", "text": "copy"})]


def test_an_invoke_has_a_limit_for_each_attempt_and_one_for_them_all():
    chart, working, finished = chart_of()

    @working.invoke(retry={"max_retries": 100, "backoff": "fixed"}, timeout="5s")
    def poll(log):
        raise ConnectionError

    poll.timed_out("1m", to=finished)
    [invoke] = chart.paths["working"].invokes
    assert invoke.retry == {"max_retries": 100, "backoff": "fixed", "timeout": "5s"}
    simulator = Simulator(chart)
    assert [simulator.advance(time).state for time in ("59s", "1s")] == ["working", "finished"]


def test_a_final_states_output_goes_to_done_and_the_charts_own_output_wins():
    chart = perdure.Chart("job", Log)
    outer, end = chart.state("outer"), chart.final("end", output=lambda log: "unused")
    outer.final("inner", output=lambda log: Note("inside"))
    outer.done(to=end).update(write)
    chart.output(lambda log: log.lines)
    assert Simulator(chart).snapshot.output == ["inside"]
