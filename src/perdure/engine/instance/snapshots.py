"""A snapshot as the two texts of a row, with its large parts in pages so that they are written only when they change.

`frame` is a line of JSON for the state's value and, unless the ledger is blank, a line for that. A large ledger is a
series, and its line says where. A large context is in the pages that `contexts.py` describes.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from perdure.chart.data import dumps, loads
from perdure.core.machine import Machine
from perdure.core.snapshot import LEDGER_DEFAULTS, Ledger, Snapshot, ledger_data
from perdure.engine.instance import contexts
from perdure.engine.instance.contexts import MAX_IN_ROW
from perdure.engine.instance.pages import REFERS, OvertakenError, Pages
from perdure.engine.instance.series import Series
from perdure.engine.store.base import Session
from perdure.engine.store.encryption import ENCRYPTED, unreadable
from perdure.engine.store.rows import Row
from perdure.errors import ConflictError, InstanceNotFoundError

LEDGER = "ledger"
# It can be shared, since a step changes only a draft of its own.
_BLANK = Ledger()
_MAX_REREADS = 20

Result = TypeVar("Result")


class Stored(NamedTuple):
    """A snapshot, with the size of its context as text and an upper estimate of the size of the rest."""

    snapshot: Snapshot
    context_size: int
    frame_size: int


def read(pages: Pages, machine: Machine) -> Stored:
    row, ledger = pages.row, _BLANK
    value, _, line = row.frame.partition("\n")
    frame_size = len(row.frame)
    if row.context[:1] == ENCRYPTED or line[:1] == ENCRYPTED:
        raise unreadable(f"instance {row.id!r}")
    if line:
        if line[0] == REFERS:
            series, frame_size = _series(line)
            assert series.head
            ledger = Ledger(**series.read(pages, series.head))
        else:
            ledger = Ledger(**loads(line))
        ledger.seal()
    if row.context[:1] == REFERS:
        context, size, _ = contexts.read(pages)
    else:
        context, size = loads(row.context), len(row.context)
    configuration = machine.program.configurations.of_json(value)
    return Stored(Snapshot(configuration, context, ledger), size, frame_size)


def _series(line: str) -> tuple[Series, int]:
    data, frame_size = loads(line[1:])
    return Series.from_json(LEDGER, data), frame_size


def write_frame(pages: Pages, snapshot: Snapshot, before: Ledger | None, frame_size: int) -> str:
    """The row's `frame`. `before` is the ledger that the row has now, if it has one."""
    ledger, line = snapshot.ledger, pages.row.frame.partition("\n")[2]
    if ledger is not before:
        series = _series(line)[0] if line[:1] == REFERS else Series(LEDGER)
        # After a fan-out or at the end, the ledger may fit in the row again.
        is_patch = series.head and before and ledger.status == before.status and len(ledger.fans) >= len(before.fans)
        line = "" if is_patch else dumps(ledger_data(ledger))
        if is_patch or len(line) > MAX_IN_ROW:
            head = series.append(pages, {name: getattr(ledger, name) for name in LEDGER_DEFAULTS}, not is_patch)
            series.drop_before(pages, head.base)
            line = REFERS + dumps([series.to_json(), frame_size if series.cost else series.size])
        else:
            series.clear(pages)
    return f"{snapshot.configuration.json}\n{line}" if len(line) > 2 else snapshot.configuration.json


def not_found(id: str) -> InstanceNotFoundError:
    return InstanceNotFoundError(f"there is no instance {id!r}")


def row_of(session: Session, id: str) -> Row:
    rows = session.load([id]).rows
    if not rows:
        raise not_found(id)
    return rows[0]


def consistently(session: Session, row: Row, use: Callable[[Row], Result]) -> Result:
    """Use a row and its pages outside a commit. If a commit comes between the two, the newer row is used."""
    for _ in range(_MAX_REREADS):
        try:
            return use(row)
        except OvertakenError:
            row = row_of(session, row.id)
    raise ConflictError(f"instance {row.id!r} keeps changing while it is read")
