"""What a strict send would do now. The send is made on a copy of the instance, which is never written."""

import time
from contextvars import copy_context
from functools import partial

from perdure.core.refusals import Verdict, verdict_of
from perdure.engine.commit import by_key
from perdure.engine.commit.requests import SendEvent
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.pages import Budget, Pages
from perdure.engine.instance.snapshots import consistently, row_of
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row


def judge(session: Session, runtime: Runtime, request: SendEvent) -> Verdict:
    settings, id = runtime.settings, by_key.id_of(session, runtime.catalog, request.key or request.instance)
    request.key = None  # If what is due ends the instance, the verdict says that.

    def try_on(row: Row) -> Verdict:
        pages = Pages(session, row, Budget(time.monotonic() + settings.time_slice))
        instance = LoadedInstance(pages, runtime.catalog.get(session, row.definition), settings, settings.now(session))
        # As in a commit, a guard sees the caller's context variables and cannot change them.
        return copy_context().run(verdict_of, partial(request.apply, instance))

    return consistently(session, row_of(session, id), try_on)
