"""Paths and coverage, where guards are functions and the data has models."""

from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

import perdure
from perdure.analysis import Coverage, random_paths, shortest_paths
from perdure.analysis.samples import samples_of
from tests.typed_order import ORDER, PAY, Charge, Expired, Line, Method, Parcel, Pay, order


def test_with_no_samples_all_is_reached_and_the_paths_cover_the_chart():
    paths = shortest_paths(order)
    assert (paths.missed, paths.failures, paths.hit_limit) == ([], [], False)
    with Coverage(order) as coverage:
        for path in paths.transitions.values():
            assert path.replay().snapshot.context == path.snapshot.context
    assert {each.message.split()[0] for each in coverage.missed} == {"weighing"}


def test_models_are_samples():
    outputs = {
        "charge": [Charge(id="c-1", fee=Decimal("0.10")), Expired("old")],
        "reserve": [Decimal("2.50")],
        "delivery": [Parcel(Decimal(1), ["left at the door"])],
    }
    paths = shortest_paths(order, input=ORDER, events=[PAY], outputs=outputs)
    assert (paths.missed, paths.failures) == ([], [])
    path = paths.states["shipped"]
    assert path.replay().snapshot.output == {"paid": "12.00", "notes": ["left at the door"]}
    assert 'resolve 0.order.paying {"id": "c-1", "fee": "0.10"}' in map(str, path.steps)
    with pytest.raises(perdure.UsageError, match="give a list"):
        shortest_paths(order, events=PAY)


@settings(max_examples=30, deadline=None, database=None)
@given(
    random_paths(
        order,
        input=st.just(ORDER),
        events=[st.builds(Pay, amount=st.decimals(1, 30, places=2), method=st.sampled_from(Method))],
    )
)
def test_strategies_of_models_are_samples(path):
    path.replay(lambda snapshot: snapshot.state in ("waiting", "lapsed") or order.context(snapshot).paid > 11)


class Tree(BaseModel):
    children: "list[Tree]"
    parent: "Tree | None"


class Everything(BaseModel):
    id: UUID
    at: datetime
    day: date
    kind: Literal["a", "b"]
    share: float = Field(gt=0, lt=1)
    count: int = Field(ge=10)
    debt: Decimal = Field(lt=0)
    code: Annotated[str, Field(min_length=6, max_length=6)]
    iban: str = Field(pattern=r"^DE\d+$", examples=["DE02"])
    pair: tuple[int, str]
    prices: dict[str, Decimal]
    lines: list[Line] = Field(min_length=2)
    tree: Tree


def test_made_up_samples_fit_their_model():
    assert {Everything.model_validate(each).kind for each in samples_of(Everything)} == {"a", "b"}


def test_what_cannot_be_made_up_is_reported():
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def is_even(cls, number):
            assert number % 2 == 0
            return number

    chart = perdure.Chart("even", Parcel)
    chart.state("a").on(Even, to=chart.final("b"))
    paths = shortest_paths(chart)
    assert "does not fit Even" in paths.failures[0]
    assert "give samples" in paths.missed[0].fix


def test_deferred_events_with_fresh_ids_do_not_pile_up():
    class Note(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    @dataclass
    class Empty: ...

    chart = perdure.Chart("notes", Empty)
    busy, idle = chart.state("busy"), chart.state("idle")
    busy.defer(Note)
    busy.on("GO", to=idle, when=lambda context: False)
    assert not shortest_paths(chart, limit=50).hit_limit
