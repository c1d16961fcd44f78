"""The forms of bodies. Those of requests are checked; those of responses only describe what `plain` gives."""

from dataclasses import fields
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema, create_model

from perdure.chart.data import Event
from perdure.core.events import outside_event
from perdure.core.snapshot import STOP, XSTATE_6_STOP, Status
from perdure.engine import records
from perdure.errors import DataError, RefusalKind

Item = TypeVar("Item")
Cursor = TypeVar("Cursor")


def callers_event(value: Any) -> Event:
    event = outside_event(value)
    if event["type"] in (STOP, XSTATE_6_STOP):
        raise DataError(f"{event['type']!r} is reserved; stop an instance with POST /instances/{{id}}/cancel")
    return event


_TYPE = {"type": "string", "minLength": 1, "not": {"pattern": r"^xstate\."}}
_EVENT = {"type": "object", "properties": {"type": _TYPE}, "required": ["type"], "additionalProperties": True}

# A model would move `type` to the front, and an event's keys keep their order.
CallersEvent = Annotated[Any, AfterValidator(callers_event), WithJsonSchema({"anyOf": [_EVENT, _TYPE]})]
Id = str | int


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(_Strict):
    machine: str = Field(description="The id of a chart")
    id: Id | None = Field(None, description="By default the Idempotency-Key, or else a new UUID")
    input: Any = None


class Skip(_Strict):
    output: Any = Field(None, description="What a skipped actor counts as having returned")
    expected_version: int | None = None


class Rollback(_Strict):
    to: int = Field(description="The version to return to")
    restart_actors: bool = Field(False, description="Start the actors again that ran then and have ended")
    expected_version: int | None = None


class Fork(_Strict):
    at: int | None = Field(None, description="The version to copy. By default the latest")
    id: Id | None = Field(None, description="That of the new instance. By default Idempotency-Key, or a random one")
    fields: dict[str, Any] = Field({}, description="New values for fields of the context")
    restart_actors: bool = Field(False, description="Start the actors again that ran then")


class Erased(BaseModel):
    erased: int = Field(description="How many instances were deleted")


class Edit(_Strict):
    fields: dict[str, Any] = {}
    drop: list[str] = []
    reason: str = Field(description="For the journal")
    expected_version: int | None = None


class Correction(_Strict):
    """The message to queue in place of a dead letter's own."""

    instance_id: Id
    event: CallersEvent
    event_id: Id | None = None
    sequence_id: int | None = None
    source: str | None = None
    timestamp: int | str | None = None
    start: str | None = None
    input: Any = None


class Recurrence(_Strict):
    """Either `start` a chart with `input`, or send `event` `to` an instance."""

    cron: str
    timezone: str = "UTC"
    start: str | None = None
    input: Any = None
    to: Id | None = None
    event: CallersEvent | None = None
    missed: records.Missed = Field("once", description="What becomes of firings that no worker was there for")
    overlap: records.Overlap = Field("allow", description="Whether to start one while the last is still active")


class Error(_Strict):
    type: str
    message: str
    data: Any


class Snapshot(_Strict):
    state: str
    value: str | dict[str, Any]
    status: Status
    context: dict[str, Any]
    output: Any
    error: Error | None
    tags: list[str]
    accepts: list[str]
    deferred: list[dict[str, Any]]


_OWN: dict[str, Any] = {
    each.name: (each.type, ...) for each in fields(records.Instance) if each.name not in ("snapshot", "_cursor")
}
Instance = create_model("Instance", __base__=Snapshot, cursor=(str, ...), **_OWN)


class Reason(_Strict):
    kind: RefusalKind
    guard: str | None = Field(description="The name of the guard that was false, or an expression's text")
    message: str


class Verdict(_Strict):
    can: bool
    reason: Reason | None


class Receipt(_Strict):
    outcome: records.Outcome
    snapshot: Snapshot
    version: int
    error: None
    reason: Reason | None = Field(description="Why the event was ignored")


class HeldReceipt(_Strict):
    outcome: Literal["waiting", "duplicate"]
    snapshot: None
    version: None
    error: None
    reason: None


class Count(_Strict):
    count: int
    warning: str | None = Field(None, description="If the filter names a state that the chart lacks")


class Result(_Strict):
    output: Any


class Page(_Strict, Generic[Item, Cursor]):
    items: list[Item]
    next: Cursor | None = Field(description="Pass it as `after` for the next page. It is null on the last")


class Instances(Page[Instance, str]):  # type: ignore[valid-type]
    warning: str | None = Field(None, description="If the filter names a state that the chart lacks")


class Chart(_Strict):
    id: str
    version: str | None
    definition: str = Field(description="The hash that an instance names")


class ChartSchemas(_Strict):
    input: dict[str, Any] | None = Field(description="The JSON Schema of the input, if it has a model")
    events: dict[str, dict[str, Any]] = Field(description="By type, that of each event that has a model")


class ChartDocument(Chart):
    document: dict[str, Any]
    schemas: ChartSchemas


class Health(_Strict):
    status: Literal["ok"]
    checks: dict[str, bool]


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str
    code: str = Field("", description="The class of the engine's error, such as ConflictError")
    fields: dict[str, str] = Field({}, description="With 422, what is wrong with each field at fault, by its path")
    error: dict[str, Any] = Field({}, description="The failure that ended the instance whose result was asked for")
    reason: dict[str, Any] = Field({}, description="The `kind`, `guard` and `message` of a strict send's refusal")
    checks: dict[str, bool] = Field({}, description="From /readyz")
