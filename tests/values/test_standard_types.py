"""The standard library's own types, and ordinary kinds of function, where their meaning is plain."""

import functools
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from types import MappingProxyType
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

import perdure
from perdure.testing import Simulator


class Name(Enum):
    GO = "GO"
    OPEN = "open"
    DOOR = "door"


DOOR = perdure.load({"id": "door", "initial": "shut", "states": {"shut": {"on": {"GO": "open"}}, "open": {}}})


def job(function, **invoke):
    invoke = {"src": "run", "input": {"@expr": "input"}, "onDone": "done", "retry": False, **invoke}
    states = {"running": {"invoke": invoke}, "done": {"type": "final", "output": {"@expr": "event.output"}}}
    return perdure.load({"id": "job", "initial": "running", "states": states}, actors={"run": function})


@pytest.mark.parametrize(
    ("zone", "name"),
    [(ZoneInfo("Europe/Paris"), "Europe/Paris"), (UTC, "UTC"), (timezone(timedelta(hours=2)), "Etc/GMT-2")],
)
def test_a_schedule_takes_a_tzinfo(engines, clock, zone, name):
    schedule = engines(DOOR, clock=clock).schedule("daily", "0 9 * * *", zone, start=DOOR)
    assert (schedule.timezone, schedule.due) == (name, datetime(2030, 1, 1, 9, tzinfo=zone).timestamp() * 1000)


def test_a_zone_with_no_name_is_refused(engines):
    with pytest.raises(perdure.DataError, match="time zone"):
        engines(DOOR).schedule("daily", "0 9 * * *", timezone(timedelta(minutes=90)), start=DOOR)


def test_a_date_is_midnight_utc(engines, clock):
    engine = engines(DOOR, clock=clock)
    engine.start(DOOR, "a")
    assert engine.send_later("a", "GO", at=date(2030, 1, 2)).due == clock.now() + 24 * 3600 * 1000


def test_enums_uuids_mappings_and_machines_stand_for_names_and_dicts(engines):
    engine = engines(DOOR)
    engine.start(Name.DOOR, UUID(int=1), MappingProxyType({"size": 1}))
    receipt = engine.send(UUID(int=1), MappingProxyType({"type": Name.GO}), event_id=Name.GO)
    assert receipt.snapshot.matches(Name.OPEN) and receipt.snapshot.context == {"size": 1}
    assert engine.send(UUID(int=1), Name.GO, "GO").outcome == "duplicate"
    assert [each.id for each in engine.list(chart=DOOR, state=Name.OPEN)] == [str(UUID(int=1))]


def test_a_path_names_a_database_and_an_export(tmp_path):
    database, export = tmp_path / "50% of?.db", tmp_path / "export.jsonl"
    with perdure.Engine(database, [DOOR]) as first, perdure.Engine(tmp_path / "second.db", [DOOR]) as second:
        first.start(DOOR, "a")
        first.export_to(export)
        assert database.exists() and second.import_from(export) == 1
        with pytest.raises(perdure.UsageError, match="part of the database"):
            first.export_to(database)
        with pytest.raises(perdure.UsageError, match="cannot read"):
            second.import_from(tmp_path / "missing.jsonl")


@pytest.mark.parametrize("items", [lambda: (1, 2), lambda: range(1, 3), lambda: (each for each in (1, 2))])
def test_a_fan_out_takes_any_collection(items):
    machine = job(lambda input: input * 2, each=items, input={"@expr": "item"})
    assert Simulator(machine).snapshot.output == [2, 4]


@dataclass
class Plain:
    sku: str


@pydantic.dataclasses.dataclass
class Checked:
    sku: str


@pytest.mark.parametrize("model", [Plain, Checked, Plain | None])
def test_a_parameter_annotated_with_a_dataclass_gets_one(model):
    def run(input: model):
        return input.sku

    assert Simulator(job(run), {"sku": "s1"}).snapshot.output == "s1"


@pytest.mark.parametrize(("annotation", "input"), [(Decimal, "1.50"), (dict | Plain, {"other": 1})])
def test_a_parameter_that_has_no_model_or_allows_a_dict_gets_json(annotation, input):
    def run(input: annotation):
        return type(input).__name__

    assert Simulator(job(run), input).snapshot.output == type(input).__name__


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **params):
        return function(*args, session="db", **params)

    return wrapper


def listing_its_own(function):
    @functools.wraps(function)
    def wrapper(input):
        return function(input, "db")

    return wrapper


def needing_one_itself(function):
    @functools.wraps(function)
    def wrapper(*args, deps, **params):
        return function(*args, session=deps, **params)

    return wrapper


def save(input, session):
    return f"{input} in {session}"


class Saver:
    def __call__(self, input):
        return save(input, "db")


@pytest.mark.parametrize(
    "function",
    [passing_on(save), listing_its_own(save), needing_one_itself(save), functools.partial(save, session="db"), Saver()],
)
def test_a_wrapper_may_supply_a_parameter(function):
    assert Simulator(job(function), "x", deps="db").snapshot.output == "x in db"


def test_a_misspelt_parameter_is_found_under_a_decorator():
    with pytest.raises(perdure.ChartError, match="did you mean 'context'"):
        job(passing_on(lambda contxt, session: None))


def test_a_wrappers_own_option_is_left_alone_and_a_partials_keyword_is_filled_in():
    @functools.wraps(lambda input: None)
    def wrapper(input, now=None):
        return now

    assert Simulator(job(wrapper), now=5).snapshot.output is None
    assert Simulator(job(functools.partial(lambda deps: deps, deps=None)), deps="db").snapshot.output == "db"
