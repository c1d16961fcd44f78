import json
from datetime import timedelta

import perdure
from perdure.analysis import draw
from perdure.analysis.diagram.captions import arrows, caption
from perdure.analysis.diagram.names import captioned
from perdure.core.definitions import from_definition
from perdure.core.machine import Machine
from perdure.testing import Simulator
from tests.typed_order import ORDER, PAY, Declined, Extend, Order, Pay, Ship, order


def words(machine):
    chart = captioned(machine.chart, machine)
    groups = [*(arrow.lines for arrow in arrows(chart)), *map(caption, chart.states)]
    return {" ".join(line.text for line in lines) for lines in groups}


def unnamed():
    chart = perdure.Chart("unnamed", Order)
    a, b = chart.state("a"), chart.state("b")
    a.on(Pay, to=b, when=lambda c: c.paid > 1).action(lambda c: print(c.email)).emit(lambda c: Ship(True))
    a.at(lambda c: c.ship_by, to=b)
    b.after(lambda c: len([it for it in c.lines if (lambda: it)()]), to=a)
    b.invoke(lambda c: c.paid).error(Declined, to=a, when=~a.is_active)
    return chart


def test_functions_are_captioned_by_their_names():
    assert words(order) >= {
        "done / keep_charge",
        "error [Declined] / note_decline",
        "at ship_by",
        "Ship [not event.is_insured]",
        "packing Extend / extend",
        "shipping invoke / delivery",
        "shipped entry / thank",
    }


def test_lambdas_are_captioned_by_their_text():
    assert words(unnamed()) >= {
        "Pay [c.paid > 1] / print(c.email), emit Ship(True)",
        "at c.ship_by",
        "b invoke / c.paid",
        "error [Declined and not in #unnamed.a]",
    }
    assert any(each.startswith("after len([it for it in c.lines") for each in words(unnamed()))


def test_without_the_code_they_are_captioned_by_their_kind():
    assert words(from_definition(unnamed().definition)) >= {
        "Pay [a guard] / an action, emit an event",
        "at a deadline",
        "after a delay",
        "b invoke / a function",
    }


def test_no_format_shows_a_place():
    for drawing in (*(draw(order, format) for format in ("svg", "mermaid", "dot")), order._repr_svg_()):
        assert "is_insured" in drawing
        assert "when" not in drawing


def test_the_xstate_export_runs_the_same_with_the_same_functions():
    def run(machine):
        simulator = Simulator(machine, ORDER)
        return [simulator.send(event).to_json() for event in (PAY, Extend(timedelta(days=1)), Ship(False))]

    exported = perdure.load(json.loads(draw(order, "xstate")))
    bound = Machine(exported.chart, exported.detached, order.bindings, exported.origin)
    assert run(bound) == run(order)
    assert run(bound)[-1]["status"] == "done"
