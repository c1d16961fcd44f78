import ast
import gc
import math
import re
import sys
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perdure
from perdure.chart import data
from perdure.chart.functions import FUNCTIONS
from perdure.errors import ChartError, PerdureError, TransitionError
from tests.chart.shorthand import chart, expr

CONTEXT = {"n": 7, "s": "a,B", "xs": [3, 1, 2], "d": {"k": None, "größe": 2}, "rows": [{"id": 1}, {"id": 2}]}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def evaluate(text, context=CONTEXT):
    machine = perdure.load(chart({"end": {"type": "final"}}, context=context, output=expr(text)))
    snapshot, _ = machine.initial_transition(now=1000)
    assert snapshot.context == context
    return snapshot.output


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("context.d.größe + context['xs'][-1]", 4),
        ("[true, false, null, context.d.k is None]", [True, False, None, True]),
        ("1 < context.n\n  <= 7", True),
        ("f'{context.n}-{upper(context.s)} #1'", "7-A,B #1"),
        ("{**context.d, 'k': (1, 2)}", {"k": [1, 2], "größe": 2}),
        ("[get(context, 'x', 5), get(context.d.k, 'x'), get(context.xs, 9)]", [5, None, None]),
        ("join(pluck(context.rows, 'id'), '+')", "1+2"),
        ("[without(context.xs, 1), without(context.d, 'k')]", [[3, 2], {"größe": 2}]),
        ("split(replace(lower(strip(' A,b ')), 'b', 'c'), ',')", ["a", "c"]),
        ("[keys(merge(context.d, {'z': 1})), values(context.d)]", [["k", "größe", "z"], [None, 2]]),
        ("[floor(1.5), ceil(1.5), round(1.256, 2), range(1, 6, 2)]", [1, 2, 1.26, [1, 3, 5]]),
        ("[startswith('ab', 'a'), endswith('ab', 'a')]", [True, False]),
        ("now + duration('1m')", 61_000),
        ("iso(add_months(timestamp('2032-01-31T09:00:00+01:00'), 1))", "2032-02-29T08:00:00.000Z"),
    ],
)
def test_an_expression_gives_its_value(text, value):
    assert evaluate(text) == value


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os')", "context.xs.append(1)", "[x for x in context.xs]", "lambda: 1", "(x := 1)", "n", "b'x'"),
        *("{1}", "1 << 9", "[*context.xs]", "f'{1:>999999999}'", "context.n is 7", "len(1, 2)", "1e999", "1j", "..."),
        *("1 # or\n+ 2", "", "-" * 60 + "1", "(" * 900 + ")" * 900, "1+" * 1001 + "1", "f'{" + "-" * 900 + "1}'"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_outside_the_subset_is_refused_at_load(text):
    with pytest.raises(ChartError, match="output"):
        evaluate(text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("context.row", "context has no field 'row'; did you mean 'rows'?"),
        ("context.s.__class__", "context.s is text, which has no '__class__'"),
        ("context.d.items", "use get(context.d, 'items')"),
        ("1 / 0", "ZeroDivisionError"),
        ("{1: 2}", "JSON keys are text"),
    ],
)
def test_a_failing_expression_says_why(text, reason):
    with pytest.raises(TransitionError, match=re.escape(reason)):
        evaluate(text)


def many(text):
    return "[" + ",".join([text] * (1900 // (len(text) + 1))) + "]"


@pytest.mark.parametrize(
    "text",
    [
        *("9 ** 9 ** 9", "'x' * 10 ** 9", "[0] * 10 ** 9", "'%999999999s' % 1", "range(10 ** 12)", "round(1, -10**9)"),
        *("replace(context.s, 'x', context.s)", "join(range(9999), context.s)", "sum([context.xs] + [context.xs])"),
        *(f"len({many(each)})" for each in ("upper(context.s)", "context.s[1:]", "context.s+'x'", "context.xs[:]")),
        *(f"{use}({many('context.s')})" for use in ("str", "duration", "timestamp", "int", "join")),
        f"context[{many('context.s')}]",
        many("context.s"),
    ],
    ids=lambda text: text[:30],
)
def test_an_expression_cannot_take_much_memory(text):
    machine = perdure.load(chart({"end": {"type": "final"}}, output=expr(text), context=expr("input")))
    input = {"s": "x" * 800_000, "xs": [0] * 20_000}
    tracemalloc.start()
    try:
        with pytest.raises(TransitionError):
            machine.initial_transition(input)
        assert tracemalloc.get_traced_memory()[1] < 70 << 20
    finally:
        tracemalloc.stop()


def grammar(atoms, templates):
    def combine(inner):
        return st.builds(lambda form, *parts: form.format(*parts), st.sampled_from(templates), inner, inner, inner)

    return st.recursive(st.sampled_from(atoms), combine, max_leaves=9)


NUMBERS = grammar(
    ["0", "1", "-3", "2.5", "True", "context['n']", "len(context['s'])", "sum(context['xs'])", "context['xs'][1]"],
    [
        *(f"({{}} {sign} {{}})" for sign in ("+", "-", "*", "/", "//", "%", "and", "or", "==", "!=", ">=")),
        *("{} - {} * {}", "({} < {} <= {})", "({} if {} else {})", "(not {})", "-{}", "({}) ** 2", "abs({})"),
        *("min({}, {})", "max([{}, {}, {}])", "round({})", "int({})", "float({})", "({} in [{}, {}])", "bool({})"),
        *("len(str({}) + 'a')", "sorted([{}, {}, {}])[1]", "len(context['s'][{}:{}])", "all([{}, {}])", "any([{}])"),
    ],
)


@seeded
@given(NUMBERS)
def test_expressions_agree_with_python(text):
    try:
        expected = eval(text, {"context": CONTEXT})
    except (ArithmeticError, TypeError):
        with pytest.raises(TransitionError):
            evaluate(text)
    else:
        assert math.isfinite(expected) and repr(evaluate(text)) == repr(expected)


ANYTHING = grammar(
    ["0", "-1", "1e308", "2**4000", "''", "'1s'", "None", "[]", "{}", "context", "context.xs", "context.s", "event"],
    [
        *(f"{name}({', '.join(['{}'] * count)})" for name in FUNCTIONS for count in (1, 2, 3)),
        *("{}[{}]", "{}[{}:{}]", "({}).k", "{{{}: {}}}", "{{**{}}}", "[{}, {}]", "-{}", 'f"{{ {} }}"'),
        *(f"({{}} {sign} {{}})" for sign in ("+", "*", "**", "%", "<", "in", "is")),
    ],
)


@settings(seeded, max_examples=500)
@given(ANYTHING | st.text() | st.text("context.n[]()'\"{}f:,*-+ 019\0\n\\"))
def test_any_text_gives_json_data_or_one_of_our_errors(text):
    with suppress(PerdureError):
        value = evaluate(text)
        assert data.loads(data.dumps(value)) == value


def test_an_expression_is_read_although_other_code_parses_in_the_middle_of_it():
    """A callback of the collector stands for a thread that runs during a collection."""
    interruptions, threshold = iter(range(5)), gc.get_threshold()

    def interrupt(phase, details):
        if sys._getframe(1).f_code is ast.parse.__code__ and next(interruptions, None) is not None:
            ast.parse("1")

    gc.callbacks.append(interrupt), gc.set_threshold(1)
    try:
        assert evaluate("context.n + context.xs[0]") == 10
    finally:
        gc.callbacks.remove(interrupt), gc.set_threshold(*threshold)
