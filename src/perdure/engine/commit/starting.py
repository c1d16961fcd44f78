"""The first version of an instance that a request starts."""

from collections.abc import Callable
from dataclasses import replace

from perdure.core.configuration import Configuration
from perdure.core.snapshot import Ledger, Snapshot
from perdure.engine.commit.requests import Request
from perdure.engine.instance.catalog import Catalog, Definition
from perdure.engine.instance.journal import Detail
from perdure.engine.instance.loaded import LoadedInstance, contained
from perdure.engine.instance.snapshots import Stored
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row, first_revision

_BLANK_ROW = Row._make([None] * len(Row._fields))._replace(version=0, frame="", context="")

Load = Callable[[Row, Definition, Stored], LoadedInstance]


def _blank(configuration: Configuration) -> Stored:
    return Stored(Snapshot(configuration, {}, Ledger()), 0, 0)


def start(
    request: Request, session: Session, catalog: Catalog, settings: Settings, now: int, load: Load
) -> LoadedInstance:
    """`load` makes the instance a part of the commit."""
    creation = request.creation
    assert creation
    machine = creation.machine
    row = _BLANK_ROW._replace(
        id=request.instance,
        chart=machine.id,
        execution=creation.execution,
        parent=creation.parent.id if creation.parent else None,
        created_at=now,
        definition=machine.hash,
        entered_at=now,
        updated_at=now,
        revision=first_revision(),
    )
    if creation.fork:
        past, begin = creation.fork
        begin(instance := load(row, catalog.get(session, past.definition), _blank(past.snapshot.configuration)))
        return instance
    input = creation.input if creation.is_checked else machine.accept_input(creation.input)
    step = contained(settings, session, machine.begin, input, now, settings.deps, None, row.id)
    catalog.store(session, machine)
    instance = load(row, Definition(machine), _blank(step.configuration))
    instance.trace, instance.agenda.parent = request.trace, creation.parent and replace(creation.parent)
    instance.agenda.inherited_rank = creation.rank
    instance.record(step, {"type": "xstate.init", "input": input}, Detail(definition=machine.hash))
    return instance
