"""A model's JSON form is not read back only where that would surely give the same."""

from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntFlag
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    Field,
    PlainSerializer,
    SecretStr,
    computed_field,
    create_model,
    model_validator,
)

import perdure
from perdure import TransitionError
from perdure.chart.exactness import exact_writer
from perdure.chart.records import from_data
from perdure.chart.writing import contents, dump, model_data


class Colour(Enum):
    RED = "red"


class Rights(IntFlag):
    READ = 1
    WRITE = 2


class Line(BaseModel):
    cents: int = Field(0, alias="inCents")


class Discounted(Line):
    discount: int = 1


@dataclass(slots=True)
class Pair:
    first: Line
    second: Line


class Tree(BaseModel):
    inner: list["Tree"] = []


class Text(str): ...


class Proxy:
    """It claims the class of what it stands for, as Django's lazy objects do."""

    def __init__(self, value):
        self.value = value

    @property
    def __class__(self):
        return type(self.value)

    def __getattr__(self, name):
        return getattr(self.value, name)


KNOWN = [
    *(int, str, bool, float, Decimal, UUID, date, datetime, AwareDatetime, Colour, Rights, Line, Pair),
    *(int | None, Literal["red"], list[int], list[Line], dict[str, Decimal]),
    *(Annotated[int, Field(gt=0)], Annotated[str, Field(pattern="^r")], Annotated[Decimal, Field(decimal_places=1)]),
]
MOMENT = datetime(2030, 10, 27, 2, 30, 0, 5)
ZONES = (None, UTC, timezone(timedelta(hours=-5.5)), timezone(timedelta(seconds=61)), ZoneInfo("Europe/Paris"))
VALUES = [
    *(None, True, 0, 1, -(2**62), 10**5000, "", "red", "1", "é\n", "😀", "\ud800", "😀\udc00", Text("red")),
    *(0.1, -0.0, 1e300, 5e-324, float("nan"), float("inf"), *map(Decimal, ("1.50", "1E+3", "-0", "0.25", "NaN"))),
    *(UUID(int=1), date.min, datetime.min, datetime.max, *(MOMENT.replace(tzinfo=zone, fold=1) for zone in ZONES)),
    *(Colour.RED, Rights.READ, Rights.READ | Rights.WRITE, Rights(8), Line(), Discounted(), {"inCents": 1}),
    *(Line.model_construct(cents="1"), Pair(Line(), Line(inCents=2)), Pair(Line(), Discounted()), SecretStr("a")),
    *([], [1], [True], (1,), [Line()], [Discounted()], {}, {"a": Decimal(1)}, {1: Decimal(1)}, {"a": 1}),
    *map(Proxy, (1, "red", Decimal(1), date.min, Line())),
]


@pytest.mark.parametrize("strict", [False, True])
def test_what_is_taken_for_exact_reads_back_the_same(strict):
    for annotation in KNOWN:
        model, taken = create_model("Holder", __config__={"strict": strict}, it=(annotation, ...)), 0
        for value in (model.model_construct(it=each) for each in VALUES):
            if (form := exact_writer(model)(value)) is not None:
                assert form == dump(value, model, "it")
                assert contents(from_data(model, form, "it")) == contents(value)
                taken += 1
        assert taken, annotation


class Checked(Line):
    @model_validator(mode="after")
    def check(self):
        return self


class Computed(Line):
    @computed_field
    def double(self) -> int:
        return 2


class Private(Line):
    _note: str = ""


class Overriding(Line):
    @classmethod
    def model_validate_json(cls, text):
        return cls(inCents=7)


@dataclass
class Derived:
    total: int = field(default=0, init=False)


@dataclass
class Amending:
    total: int = 0

    def __post_init__(self): ...


class Masking(Line):
    def __getattribute__(self, name):
        return 0 if name == "cents" else super().__getattribute__(name)


@dataclass
class Guessing:
    total: int = 0

    def __getattr__(self, name):
        raise AttributeError(name)


class Vague(Enum):
    ONE, OTHER = "one", "other"

    @property
    def value(self):
        return "same"


class Merged(Enum):
    ONE, OTHER = "one", "other"


Merged.OTHER._value_ = "one"


def holder(annotation, default, **config):
    return create_model("Holder", __config__=config, it=(annotation, default))


@pytest.mark.parametrize(
    "model",
    [
        *(Checked, Computed, Private, Overriding, Derived, Amending, Tree, Masking, Guessing),
        holder(Vague, Vague.OTHER),
        holder(Merged, Merged.OTHER),
        holder(Annotated[int, AfterValidator(abs)], 0),
        holder(Annotated[int, PlainSerializer(abs)], 0),
        holder(int, Field(0, exclude=True)),
        holder(int, Field(0, serialization_alias="other")),
        holder(list[int], Field([], max_length=1)),
        holder(Any, 0),
        holder(int | str, 0),
        holder(str, "", str_strip_whitespace=True),
        holder(int, 0, extra="allow"),
        holder(Colour, Colour.RED, use_enum_values=True),
    ],
)
def test_code_of_the_users_and_unknown_options_are_always_read_back(model):
    assert exact_writer(model)(model()) is None


def test_a_deleted_field_is_not_taken_from_a_base_class():
    class Defaults:
        count = 7

    with pytest.warns(UserWarning, match="shadows"):

        class Counter(Defaults, BaseModel):
            count: int = 0

    counter = Counter()
    del counter.count
    assert exact_writer(Counter)(counter) is None


def test_a_constraint_that_raises_gives_a_data_error():
    model = holder(Decimal, Field(Decimal(0), multiple_of=Decimal("0.01")))
    with pytest.raises(perdure.DataError, match="does not fit"):
        model_data(model.model_construct(it=Decimal("1E+999999")), "it")


def updated(model, *updates):
    chart = perdure.Chart("chart", model)
    state = chart.state("idle")
    for index, update in enumerate(updates):
        state.on(f"E{index}").update(update)
    snapshots = [chart.initial_transition()[0]]
    for index in range(len(updates)):
        snapshots.append(chart.transition(snapshots[-1], f"E{index}")[0])
    return [each.context for each in snapshots]


def test_a_model_that_a_function_keeps_is_no_part_of_a_snapshot():
    class Basket(BaseModel):
        items: list[int] = []

    def keep(basket):
        basket.items.append(1)
        kept.append(basket)

    def meddle(basket):
        kept[0].items.append(2)

    kept = []
    assert updated(Basket, keep, meddle) == [{"items": []}, {"items": [1]}, {"items": [1]}]


def test_an_update_is_held_to_its_constraints_and_converted():
    model = holder(Decimal, Field(Decimal(1), gt=0))
    assert updated(model, lambda context: setattr(context, "it", 5))[-1] == {"it": "5"}
    with pytest.raises(TransitionError, match="context.it: Input should be greater than 0"):
        updated(model, lambda context: setattr(context, "it", Decimal(0)))


def test_a_model_is_read_by_its_own_method_and_by_its_latest_schema():
    assert from_data(Overriding, {}, "it").cents == 7
    model = holder(int, 0)
    assert exact_writer(model)(model()) == {"it": 0}
    model.model_fields["it"].metadata += Field(gt=0).metadata
    model.model_rebuild(force=True)
    assert exact_writer(model)(model()) is None
    with pytest.raises(perdure.DataError, match="greater than 0"):
        from_data(model, {"it": 0}, "it")
