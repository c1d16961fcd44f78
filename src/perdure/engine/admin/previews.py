"""What an operator's change would do. It is made on a copy of the instance, which is never written."""

from perdure.core.snapshot import Snapshot
from perdure.engine.instance import edits
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.snapshots import consistently, row_of
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row


def rolled_back(session: Session, runtime: Runtime, id: str, version: int) -> tuple[Snapshot, list[str]]:
    """The snapshot afterwards, and the actors that would have to start again. Raises what a rollback would."""

    def try_on(row: Row) -> tuple[Snapshot, list[str]]:
        definition, settings = runtime.catalog.get(session, row.definition), runtime.settings
        instance = LoadedInstance(Pages(session, row), definition, settings, settings.now(session))
        running = {actor["token"] for actor in instance.snapshot.ledger.actors.values()}
        edits.roll_back(instance, runtime.catalog, version, restart_actors=True)
        actors = instance.snapshot.ledger.actors
        return instance.snapshot, [name for name, actor in actors.items() if actor["token"] not in running]

    return consistently(session, row_of(session, id), try_on)
