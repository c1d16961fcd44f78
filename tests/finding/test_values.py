"""Sortable texts keep the order of what they stand for."""

from datetime import UTC, timedelta, timezone
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.engine import sortable

quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)
numbers = (
    st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.decimals(allow_nan=False, allow_infinity=False)
)
zones = st.sampled_from([UTC, timezone(timedelta(hours=9)), timezone(-timedelta(hours=3, minutes=30))])


def compare(first, second):
    return (first > second) - (first < second)


@quick
@given(numbers, numbers)
def test_numbers(first, second):
    texts = [sortable.of_value(str(it) if isinstance(it, Decimal) else it, None) for it in (first, second)]
    assert compare(*texts) == compare(Decimal(str(first)), Decimal(str(second)))


@quick
@given(st.datetimes(timezones=zones), st.datetimes(timezones=zones))
def test_times(first, second):
    assert compare(*(sortable.of_value(it.isoformat(), None) for it in (first, second))) == compare(first, second)


@quick
@given(st.text("\0\1\2a1é😀", max_size=4), st.text("\0\1\2a1é😀", max_size=4))
def test_texts(first, second):
    texts = [sortable.of_value(it, "text") for it in (first, second)]
    assert compare(*texts) == compare(first, second)
    assert compare(*(it.encode() for it in texts)) == compare(first, second)
    assert "\0" not in texts[0]


@quick
@given(st.integers(-(1 << 50), 1 << 50), st.integers(-(1 << 50), 1 << 50))
def test_moments(first, second):
    assert compare(sortable.of_moment(first), sortable.of_moment(second)) == compare(first, second)
    assert sortable.moment_of(sortable.of_moment(first)) == first
