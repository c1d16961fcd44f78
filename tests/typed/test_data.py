"""No data is lost without a word between a typed chart's models and what is stored."""

import binascii
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, Literal, Protocol, TypedDict
from uuid import UUID, uuid4

import pytest
from pydantic import AliasChoices, AliasPath, AwareDatetime, BaseModel, Field, SecretStr, computed_field
from pydantic.alias_generators import to_camel

import perdure
from perdure import DataError, Migration, TransitionError
from perdure.analysis import shortest_paths
from perdure.testing import Simulator
from tests.engine.charts import expr


class Plain(BaseModel):
    amount_due: int = 0


class Camel(BaseModel, alias_generator=to_camel):
    amount_due: int = 0


class Renamed(BaseModel):
    total: int = 0
    padding: str = ""
    reference: UUID = Field(default_factory=uuid4)


def idle(model, **options):
    chart = perdure.Chart("chart", model, **options)
    return chart, chart.state("idle")


@pytest.mark.parametrize(("given", "context"), [(Camel(amountDue=5), Plain), (Plain(amount_due=5), Camel)])
def test_an_inputs_fields_go_by_their_names_whatever_their_aliases(given, context):
    chart, _ = idle(context, input=type(given))
    assert chart.context(Simulator(chart, given).snapshot).amount_due == 5


def test_an_edit_takes_names_and_bare_values_and_no_unknown_field(engines):
    class Loan(Camel):
        due_at: datetime | None = None

    chart, _ = idle(Loan)
    engine, moment = engines(chart), datetime(2030, 1, 1, tzinfo=UTC)
    engine.start(chart, "a")
    edited = engine.edit("a", {"amount_due": 9, "dueAt": moment}, reason="repair")
    assert (chart.context(edited), list(edited.context)) == (Loan(amountDue=9, dueAt=moment), ["amountDue", "dueAt"])
    with pytest.raises(DataError, match="did you mean 'amountDue'"):
        engine.edit("a", {"amountDeu": 1}, reason="repair")


def test_a_migration_needs_all_of_the_context_to_be_read_and_to_fit():
    class Strict(BaseModel):
        amount_due: Literal[0] = 0

    plain, camel = (Simulator(idle(type(it))[0], it).snapshot for it in (Plain(amount_due=5), Camel(amountDue=5)))
    assert Migration().apply(plain, idle(Camel)[0])[0].context == {"amountDue": 5}
    assert Migration(context={"amount_due": 9}).apply(camel, idle(Camel)[0])[0].context == {"amountDue": 9}
    for snapshot, model, fault in (
        (camel, Plain, "amountDue: Plain reads no such field"),
        (plain, Strict, "should be 0"),
    ):
        with pytest.raises(perdure.MigrationError, match=fault):
            Migration().apply(snapshot, idle(model)[0])


@pytest.mark.parametrize(("padding", "count"), [("", 1), ("x" * 50_000, 1), ("", 100)], ids=["small", "large", "many"])
def test_unfinished_effects_are_migrated_with_their_instance(engines, padding, count):
    class Padded(Plain):
        padding: str

    seen = []

    def declare(model, version):
        def charge(context, item):
            seen.append(context)

        def note(context):
            seen.append(context)

        def add(context):
            context.amount_due += 1

        chart, state = idle(model, version=version)
        for _ in range(count):
            state.entry.action(note)
        state.entry.update(add)
        state.invoke_each(lambda context: range(count))(charge)
        return chart

    engines(declare(Padded, 1)).start("chart", "a", Padded(amount_due=70, padding=padding))
    engine = engines(new := declare(Renamed, 2))
    migration = Migration(context={"total": expr("context.amount_due")}, drop=["amount_due"])
    assert engine.migrate(new, migration).passed == 1
    engine.work(until_idle=True)
    assert [(each.total, each.padding) for each in seen] == [(70, padding)] * count + [(71, padding)] * count
    # A default that varies is stored, so that every attempt sees the same.
    assert {each.reference for each in seen[count:]} == {new.context(engine.get("a")).reference}
    assert not engine.verify().problems


def test_a_change_to_a_field_that_cannot_be_read_back_is_refused():
    @dataclass
    class Cart:
        price: int = 1
        total: int = field(init=False)
        tries: int = field(default=0, init=False)

        def __post_init__(self):
            self.total = 2 * self.price

    chart, state = idle(Cart)
    state.on("PRICE").update(lambda cart: setattr(cart, "price", 5))
    state.on("TRY").update(lambda cart: setattr(cart, "tries", 1))
    simulator = Simulator(chart)
    assert chart.context(simulator.send("PRICE")).total == 10
    with pytest.raises(TransitionError, match=r"context\.tries is in a field with init=False"):
        simulator.send("TRY")


def test_an_update_keeps_what_python_takes_for_equal_and_cannot_remove_a_field():
    class Loose(BaseModel, extra="allow"):
        notes: dict[str, Any] = {"a": 1, "b": 2}

    chart, state = idle(Loose)
    state.on("SET").update(lambda it: setattr(it, "notes", {"b": 2, "a": True}))
    state.on("DELETE").update(lambda it: delattr(it, "token"))
    simulator = Simulator(chart, Loose(token="t"))
    assert repr(simulator.send("SET").context["notes"]) == "{'b': 2, 'a': True}"
    with pytest.raises(TransitionError, match="cannot remove the field 'token'"):
        simulator.send("DELETE")


class Discounted(Plain):
    discount: int = 20


def test_a_subclass_is_not_cut_down_to_its_base():
    chart, state = idle(Plain)

    @state.invoke
    def quote(context) -> Plain:
        return Discounted()

    with pytest.raises(DataError, match="discount: Plain reads no such field"):
        Simulator(chart, Discounted())
    with pytest.raises(DataError, match="is a Discounted, which would come back as a Plain"):
        Simulator(chart)


class Kind(StrEnum):
    NEW = "new"


def test_enum_values_and_alias_paths_are_taken():
    class Ticket(BaseModel, use_enum_values=True):
        kind: Kind = Kind.NEW
        cents: int = 0

    class Hook(BaseModel):
        cents: int = Field(validation_alias=AliasPath("data", "cents"))

    chart, state = idle(Ticket)
    state.on(Hook).update(lambda ticket, hook: setattr(ticket, "cents", hook.cents))
    assert Simulator(chart, Ticket()).send(Hook(data={"cents": 4})).context == {"kind": "new", "cents": 4}


def test_now_and_a_spawned_functions_output_come_as_declared():
    def weigh(context) -> Decimal:
        return Decimal("1.50")

    def note(context, output, now: AwareDatetime):
        seen.extend((output, now))

    (chart, state), seen = idle(Plain), []
    state.entry.spawn(weigh, id="scale")
    state.on_spawned("scale").action(note)
    Simulator(chart, now="2030-01-01")
    assert seen == [Decimal("1.50"), datetime(2030, 1, 1, tzinfo=UTC)]


def test_a_tagged_union_can_be_made_up():
    class Card(BaseModel):
        kind: Literal["card"] = "card"

    class Cash(BaseModel):
        kind: Literal["cash"] = "cash"

    class Sale(BaseModel):
        method: Annotated[Card | Cash, Field(discriminator="kind")]

    assert shortest_paths(idle(Sale)[0]).failures == []


def failing(raised):
    chart, state = idle(Plain)

    @state.invoke(retry=False)
    async def work(context):
        raise raised()

    for kind in (sqlite3.Error, binascii.Error, ConnectionError):
        work.error(kind, to=chart.final(kind.__module__))
    work.error(to=chart.final("other"))
    return chart


@pytest.mark.parametrize(
    ("raised", "state"),
    [(sqlite3.IntegrityError, "sqlite3"), (binascii.Error, "binascii"), (type("Error", (Exception,), {}), "other")],
)
def test_error_tells_classes_of_one_name_apart(raised, state):
    assert Simulator(failing(raised)).snapshot.state == state


def test_a_failure_is_judged_by_its_stored_classes_and_not_by_those_that_are_imported():
    chart = failing(OSError)
    snapshot, [start] = chart.initial_transition()
    error = {"type": "Unknown", "message": "", "data": None, "classes": ["sdk.Unknown", "builtins.ConnectionError"]}
    assert chart.transition(snapshot, start.failed(error))[0].state == "builtins"


def migrated(stored, model, **migration):
    old = perdure.load({"id": "chart", "initial": "idle", "context": stored, "states": {"idle": {}}})
    return Migration(**migration).apply(Simulator(old).snapshot, idle(model)[0])[0].context


def test_a_field_is_unread_only_if_its_value_makes_no_difference():
    class Account(BaseModel):
        token: SecretStr
        note: str = Field("", exclude=True)
        cents: int = Field(0, validation_alias=AliasChoices("cents", "pence"))
        by_day: dict[datetime, int] = {}

    given = {"token": "t", "note": "", "pence": 5, "by_day": {"2030-01-01T00:00:00+00:00": 1}}
    assert Account(**migrated(given, Account)).cents == 5
    with pytest.raises(perdure.MigrationError, match="context.total: Account reads no such field"):
        migrated({**given, "total": 70}, Account)


def test_a_field_with_an_alias_is_set_and_dropped_by_either_name(engines):
    class Bill(BaseModel):
        line: Camel

        @computed_field
        def double(self) -> int:
            return 2 * self.line.amount_due

    assert migrated({"amount_due": 1}, Camel, context={"amountDue": 2}) == {"amountDue": 2}
    assert migrated({"amountDue": 1}, Camel, drop=["amount_due"]) == {"amountDue": 0}
    engine = engines(idle(Bill)[0])
    engine.start("chart", "a", {"line": {"amountDue": 1}})
    assert engine.edit("a", {"line": {"amountDue": 2}}, reason="repair").context["double"] == 4
    with pytest.raises(DataError, match="line.amount_due: Bill reads no such field"):
        engine.edit("a", {"line": {"amount_due": 3}}, reason="repair")


RENAME = Migration(context={"total": expr("context.amount_due")}, drop=["amount_due"])


def test_a_rollback_restarts_no_actor_with_a_context_from_before_a_migration(engines):
    def declare(model, version):
        chart, state = idle(model, version=version)
        state.invoke(lambda context: None).done(to=chart.state("paid"))
        return chart

    engines(declare(Plain, 1)).start("chart", "a")
    engine = engines(declare(Renamed, 2))
    assert engine.migrate("chart", RENAME).passed == 1
    engine.work(until_idle=True)
    with pytest.raises(perdure.UsageError, match="from before a migration"):
        engine.rollback("a", 2, restart_actors=True)
    assert engine.rollback("a", 1, restart_actors=True).context == {"amount_due": 0}


def test_a_child_whose_input_would_not_be_read_has_to_start_first(engines):
    def declare(model, version):
        child = perdure.Chart("child", model, version=version)
        child.state("idle")
        chart, state = idle(model, version=version)
        state.invoke_child(child, input=lambda context: context)
        return chart

    engines(declare(Plain, 1)).start("chart", "a", Plain(amount_due=70))
    assert "start first" in engines(declare(Renamed, 2)).migrate("chart", RENAME).problems["a"][0]


def test_an_unfinished_effects_event_is_adapted_and_its_defaults_are_the_instances(engines):
    class Pay(BaseModel):
        amount: int = 0

    def receipt(context, event: Pay):
        seen.append((event.amount, context.reference))

    on = {"PAY": {"actions": "receipt"}, "ADD": {"context": {"total": 1}}}
    old = engines(
        perdure.load({"id": "chart", "initial": "idle", "states": {"idle": {"on": on}}}, actions={"receipt": print})
    )
    old.send("a", {"type": "PAY", "cents": 70}, start="chart"), old.send("a", "ADD")
    (chart, state), seen = idle(Renamed, version=2), []
    state.on(Pay).action(receipt)
    engine = engines(chart)
    engine.migrate(chart, Migration(events={"PAY": {"type": "Pay", "amount": expr("event.cents")}}))
    engine.work(until_idle=True)
    assert seen == [(70, chart.context(engine.get("a")).reference)]


class Count(TypedDict):
    number: int


class Owing(Protocol):
    amount_due: int


def output_of(annotation, value):
    def work(context):
        return value

    (chart, state), seen = idle(Plain), []
    work.__annotations__ = {"return": annotation}
    state.invoke(work).done().action(lambda context, output: seen.append(output))
    Simulator(chart)
    return seen[0]


@pytest.mark.parametrize(
    ("annotation", "value", "output"),
    [
        (Count, {"number": 1}, {"number": 1}),
        (Annotated[Plain, "a note"], Plain(), Plain()),
        (Sequence[Plain], (Plain(),), [Plain()]),
        (Iterable[Plain], [Plain()], [Plain()]),
        (BaseModel, Plain(), {"amount_due": 0}),
        (Owing, Plain(), {"amount_due": 0}),
    ],
)
def test_ordinary_return_annotations_are_taken(annotation, value, output):
    assert output_of(annotation, value) == output


def test_a_subclass_is_found_however_deep_it_is():
    with pytest.raises(DataError, match="is a Discounted"):
        output_of(dict[str, list[Plain]], {"all": [Discounted()]})
