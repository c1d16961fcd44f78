"""Writing all stored data again under the engine's first key."""

import time
from collections.abc import Callable

from perdure.engine.admin.erasure import remove_traces
from perdure.engine.runtime import Runtime
from perdure.engine.store import encryption, tables
from perdure.engine.store.base import Session
from perdure.engine.store.encryption import Values
from perdure.engine.store.errors import DatabaseError, LockedError
from perdure.errors import StoreError, UsageError


def reencrypt(runtime: Runtime, progress: Callable[[int], object] | None, vacuum: bool) -> int:
    """Each page of rows is a commit, and changes no meaning, so it is safe beside workers and can be run again."""
    done, unreadable = 0, dict[str, StoreError]()
    if not runtime.settings.encryption_keys:
        raise UsageError("this engine has no encryption_keys")

    def rewrite(session: Session, table: str, after: Values) -> tuple[Values, int, int]:
        """Returns the page's last row, how many rows needed a change, and how many of those got it."""
        rows, pairs = tables.page_after(session, table, after), []
        for row in rows:
            try:
                if (new := session.reencrypted(table, row)) != row:
                    pairs.append((row, new))
            except DatabaseError:
                raise
            except StoreError as error:
                unreadable[str(error)] = error
        return rows[-1] if rows else (), len(pairs), tables.replace_texts(session, table, pairs) if pairs else 0

    runtime.read(tables.watch_other_keys)
    for table in encryption.COLUMNS:
        after: Values = ()
        deadline = runtime.committer.deadline()
        while True:
            last, needed, changed = runtime.read(rewrite, table, after)
            done += changed
            if changed == needed:
                if progress:
                    progress(done)
                if not last:
                    break
                after, deadline = last, runtime.committer.deadline()
            elif time.monotonic() < deadline:
                time.sleep(0.02)
            else:
                raise LockedError("another transaction has kept a row locked; run this again")
    for first in unreadable.values():
        raise StoreError(f"{len(unreadable):,} rows were left as they are; of the first, {first}")
    for id in runtime.read(tables.forget_other_keys):
        how = "without encryption" if id == encryption.PLAIN else f"with the key {id}"
        raise StoreError(f"a process still writes {how}; give it the new first key, and run this again")
    if vacuum:
        remove_traces(runtime)
    return done
