"""What a store does, and the queries on instances that are the same on every database."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from perdure.chart.data import dumps
from perdure.engine.store.encryption import Cipher, Values
from perdure.engine.store.errors import UnavailableError
from perdure.engine.store.rows import (
    COLUMNS,
    PAGE_BYTES,
    ROW_TEXTS,
    Change,
    Lane,
    Loaded,
    Place,
    Precondition,
    Row,
    Survey,
)
from perdure.engine.store.schema import TABLES

# Takes the seconds until the work is due, and its instance if there is only one.
Wake = Callable[[float, str | None], None]


def _distinct(name: str, column: str, condition: str, table: str = "instances") -> str:
    """Walk an index from one value to the next. Neither database does that for DISTINCT, which reads every row."""
    return f"""{name}(value) AS (
        SELECT min({column}) FROM {{p}}{table} WHERE {condition}
        UNION ALL SELECT (SELECT min({column}) FROM {{p}}{table} WHERE {column} > value AND {condition})
        FROM {name} WHERE value IS NOT NULL)"""


_SURVEY = f"""WITH RECURSIVE {_distinct("waking", "definition", "wake_at IS NOT NULL")},
    {_distinct("lanes", "lane", "lane IS NOT NULL")}, {_distinct("charts", "chart", "TRUE", "schedules")},
    {_distinct("filed", "lane", "TRUE", "waits")}
    SELECT 'now', NULL, {{now}}
    UNION ALL SELECT 'wake', value, (
        SELECT min(wake_at) FROM {{p}}instances WHERE definition = value AND wake_at IS NOT NULL
    ) FROM waking WHERE value IS NOT NULL
    UNION ALL SELECT 'schedule', value, (
        SELECT min(due) FROM {{p}}schedules WHERE chart = value
    ) FROM charts WHERE value IS NOT NULL
    UNION ALL SELECT 'schedule', '', min(check_at) FROM {{p}}held
    UNION ALL SELECT 'schedule', '', min(until) FROM {{p}}progress
    UNION ALL SELECT 'schedule', '', min(check_at) FROM {{p}}keys WHERE check_at IS NOT NULL
    UNION ALL SELECT 'lane', value, (
        SELECT min(due) FROM {{p}}waits WHERE lane = value
    ) FROM filed WHERE value IS NOT NULL
    UNION ALL SELECT 'lane', value, {-1 << 62} FROM lanes WHERE value IS NOT NULL"""

_PLACES = f"""WITH RECURSIVE {_distinct("places", "place", "TRUE")}
    SELECT place, chart, definition, status, state, {{state_value}} FROM {{p}}instances WHERE id {{among}}
        SELECT (SELECT id FROM {{p}}instances WHERE place = value ORDER BY entered_at LIMIT 1) FROM places))"""


class Session(AbstractContextManager["Session", None]):
    """A few reads and at most one `write` or `commit`. Leaving it undoes what was not committed.

    It holds a connection only during a statement or a transaction.
    """

    store: "Store"
    # The seconds for which it may keep instances locked while it is silent, where the database can enforce that.
    lock_limit = 2.0
    # A session in the caller's transaction has this, which opens one outside it.
    outside: "Callable[[], Session] | None" = None
    # For each migration, the statements of this database alone.
    extra_migrations: Sequence[Sequence[str]]
    # What makes a row that is read stay as it is, where the commit may be long in coming.
    until_committed = ""
    _has_listed_key = False

    @property
    def may_block_writers(self) -> bool:
        """Whether this is a caller's transaction that would keep a connection of our own from writing."""
        return False

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Run a statement that has `?` for parameters and the store's words in braces."""

    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def page(
        self, sql: str, parameters: Sequence[Any], texts: Sequence[str], size: int = PAGE_BYTES, lock: bool = False
    ) -> list[Any]:
        """The first rows of a query, until their columns `texts` reach `size`. Only an empty page means the end.

        With `lock`, a store that has row locks takes them, and passes over the rows that others have.
        """

    @abstractmethod
    def load(self, ids: Collection[str]) -> Loaded:
        """Those of the instances that exist, as far as they fit in one page."""

    def estimate_now(self) -> int | None:
        """The database's time, if that can be had for much less than a `load`."""
        return None

    def rely_on_estimate(self, now: int) -> None:
        """Have `write` leave all its changes out if the estimate proves wrong."""

    @abstractmethod
    def unmet(self, preconditions: Collection[Precondition]) -> set[Precondition]: ...

    @abstractmethod
    def seen(self, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        """Which of these pairs of instance and event id are recorded. Ask after `load`, so that a write covers it."""

    @abstractmethod
    def heads(self, counts: Mapping[str, int], now: int) -> list[tuple[str, str, int]]:
        """The flow, instance and time of each flow's first waits that are due. It locks as `page` does."""

    @abstractmethod
    def lock(self, ids: Collection[str]) -> None:
        """Keep other writers from these instances, as far as that is possible without waiting for one of them."""

    @abstractmethod
    def lock_name(self, name: str) -> None:
        """Wait until no other session has locked this name."""

    @abstractmethod
    def try_lock_name(self, name: str) -> bool:
        """Lock a name unless that means waiting for a session which holds nothing else that this one needs."""

    @abstractmethod
    def write(self, changes: Sequence[Change]) -> set[str]:
        """Commit, and return the ids whose changes were left out because another writer came first."""

    @abstractmethod
    def commit(self) -> None: ...

    def expect_writes(self) -> None:
        """Prepare the caller's transaction for a call that may read before it writes."""

    def decrypted(self, table: str, rows: Iterable[Values], *key: Any) -> list[Any]:
        """The rows have the table's first columns, but for those of the `key` that they share."""
        return [self.store.cipher.decrypt(table, (*key, *row))[len(key) :] for row in rows]

    def instances(self, rows: Iterable[Values]) -> list[Row]:
        """Whole rows of instances as they were read, decrypted."""
        found, cipher = list(map(Row._make, rows)), self.store.cipher
        return list(map(cipher.decrypt_instance, found)) if cipher.keys else found

    def encrypted(self, table: str, row: Values) -> Values:
        return self._writing_cipher().encrypt(table, row)

    def reencrypted(self, table: str, row: Values) -> Values:
        return self._writing_cipher().reencrypt(table, row)

    def encrypted_changes(self, changes: Sequence[Change]) -> Sequence[Change]:
        return list(map(self._writing_cipher(changes).encrypt_change, changes)) if self.store.cipher.keys else changes

    def _writing_cipher(self, changes: Sequence[Change] = ()) -> Cipher:
        """A key is listed when it writes and no sooner, so that a reader with a wrong one locks nobody out.

        Each session looks, since a rollback or a change of key may have taken it off the list.
        """
        cipher = self.store.cipher
        if cipher.listed_id and not self._has_listed_key:
            sql = f"SELECT 1 FROM {{p}}encryption_keys WHERE id = ? AND is_used {self.until_committed}"
            if not self.query(sql, (cipher.listed_id,)):
                if changes and not any(each.is_new or self.revision(each.row.id) == each.base for each in changes):
                    return cipher  # None of them will be written.
                sql = "INSERT INTO {p}encryption_keys VALUES (?, TRUE) ON CONFLICT (id) DO UPDATE SET is_used = TRUE"
                self.query(sql, (cipher.listed_id,))
            self._has_listed_key = True
        return cipher

    def refuse_unknown_keys(self) -> None:
        self.store.cipher.admit(id for (id,) in self.query("SELECT id FROM {p}encryption_keys"))

    def remove_traces(self) -> bool:
        """Rewrite a database that is a file, without what has been deleted. It is false inside a transaction."""
        return True

    def load_all(self, ids: Iterable[str]) -> Iterator[Row]:
        """Those that exist, in the order given, and with no more than a page of them in memory."""
        wanted = list(ids)
        while wanted:
            _, rows, left_out = self.load(wanted)
            if wanted[0] in left_out:
                rows, left_out = self.load(wanted[:1]).rows, wanted[1:]
            found, unknown = {row.id: row for row in rows}, set(left_out)
            end = next((place for place, id in enumerate(wanted) if id in unknown), len(wanted))
            yield from (found[id] for id in wanted[:end] if id in found)
            wanted = wanted[end:]

    def survey(self) -> Survey:
        found = self.query(_SURVEY)
        firings = [(time, name) for kind, name, time in found if kind == "schedule" and time is not None]
        return Survey(
            next(time for kind, _, time in found if kind == "now"),
            {name: time for kind, name, time in found if kind == "wake" and time is not None},
            {Lane.of_text(name): time for kind, name, time in found if kind == "lane" and time is not None},
            {name: time for time, name in sorted(firings, reverse=True)},  # of two under one name, the earlier
        )

    def due(self, definition: str, now: int, limit: int, size: int) -> list[Row]:
        sql = f"SELECT {COLUMNS} FROM {{p}}instances WHERE definition = ? AND wake_at <= ? ORDER BY wake_at LIMIT ?"
        return self.instances(self.page(sql, (definition, now, limit), ROW_TEXTS, size, lock=True))

    def ready(self, lane: Lane, limit: int, size: int) -> list[Row]:
        sql = f"SELECT {COLUMNS} FROM {{p}}instances WHERE lane = ? ORDER BY ready_at LIMIT ?"
        return self.instances(self.page(sql, (lane.text, limit), ROW_TEXTS, size, lock=True))

    def unlocked(self, ids: Collection[str], size: int) -> list[Row]:
        """Those of the instances that no other session has locked, as far as they fit in a page."""
        sql = f"SELECT {COLUMNS} FROM {{p}}instances WHERE id {{in_texts}}"
        return self.instances(self.page(sql, (dumps(list(ids)),), ROW_TEXTS, size, lock=True))

    def leases(self, definition: str, before: int) -> set[tuple[str, int]]:
        """The instances with a lease that ends before the given time, and when it does."""
        sql = "SELECT id, leased_until FROM {p}instances WHERE definition = ? AND wake_at <= ? AND leased_until <= ?"
        return set(self.query(sql, (definition, before, before)))

    def by_name(self, select: str, names: Collection[str], *values: Any) -> dict[str, int]:
        """An aggregate for each of the names that has rows."""
        sql = select + " WHERE name {in_texts} GROUP BY name"
        return dict(self.query(sql, (*values, dumps(list(names))))) if names else {}

    def permits(self, names: Collection[str], leased_at: int | None = None) -> dict[str, int]:
        """How many attempts are running under each name. With `leased_at`, not those whose leases had ended by then."""
        if leased_at is None:
            return self.by_name("SELECT name, count(*) FROM {p}permits", names)
        is_leased = "(SELECT leased_until FROM {p}instances WHERE id = instance) > ?"
        return self.by_name(f"SELECT name, count(*) FILTER (WHERE {is_leased}) FROM {{p}}permits", names, leased_at)

    def release_permits(self, instance: str, lease: str) -> None:
        """A permit for a limit's key has that key after the name of its lease."""
        sql = "DELETE FROM {p}permits WHERE instance = ? AND lease BETWEEN ? AND ?"
        self.query(sql, (instance, lease, f"{lease}~"))

    def pages(self, instance: str, group: str, first: int, end: int, size: int = PAGE_BYTES) -> list[tuple[int, str]]:
        sql = "SELECT number, body FROM {p}pages WHERE instance = ? AND spool = ? AND number >= ? AND number < ?"
        rows = self.page(sql + " ORDER BY number", (instance, group, first, end), ["body"], size)
        return self.decrypted("pages", rows, instance, group)

    def page_keys(self, instance: str) -> list[tuple[str, int]]:
        return self.query("SELECT spool, number FROM {p}pages WHERE instance = ?", (instance,))

    def journal(
        self, instance: str, after: int, limit: int, size: int = PAGE_BYTES
    ) -> list[tuple[int, int, str, str, str, str]]:
        sql = """SELECT version, at, outcome, state, event, detail FROM {p}journal
            WHERE instance = ? AND version > ? ORDER BY version LIMIT ?"""
        return self.decrypted("journal", self.page(sql, (instance, after, limit), ["event", "detail"], size), instance)

    def states_backwards(self, instance: str, version: int) -> Iterator[tuple[int, str]]:
        """The time and state of a version, and of each before it."""
        sql = """SELECT at, state, version FROM {p}journal
            WHERE instance = ? AND version <= ? ORDER BY version DESC LIMIT ?"""
        size = 20
        while version and (page := self.query(sql, (instance, version, size))):
            yield from (each[:2] for each in page)
            version, size = page[-1][2] - 1, min(4 * size, 5000)

    def define(self, hash: str, chart: str, body: str) -> bool:
        """Store a definition, and say whether it is there for good, whatever becomes of this session."""
        if self.definition(hash) is None:
            self.query("INSERT INTO {p}definitions VALUES (?, ?, ?, {now}) ON CONFLICT DO NOTHING", (hash, chart, body))
        return not self.in_transaction()

    def definition(self, hash: str) -> tuple[str, str, int] | None:
        """Its chart's id, its text, and when it was first stored."""
        return next(iter(self.query("SELECT chart, body, stored_at FROM {p}definitions WHERE hash = ?", (hash,))), None)

    def definitions(self, chart: str | None) -> list[str]:
        return [hash for hash, id in self.query("SELECT hash, chart FROM {p}definitions") if chart in (None, id)]

    def is_provisional(self, hash: str) -> bool:
        """Whether a definition may be only in the caller's transaction, so that a rollback would take it away."""
        if self.outside is None or self.definition(hash) is None:
            return False
        try:
            with self.outside() as session:
                return session.definition(hash) is None
        except UnavailableError:
            return True

    def places(self) -> list[Place]:
        return list(map(Place._make, self.query(_PLACES)))

    def revision(self, instance: str) -> int | None:
        return next((it for (it,) in self.query("SELECT revision FROM {p}instances WHERE id = ?", (instance,))), None)

    def last_version(self, instance: str) -> int:
        return int(self.query("SELECT coalesce(max(version), 1) FROM {p}journal WHERE instance = ?", (instance,))[0][0])

    def remove(self, rows: Sequence[Row]) -> int:
        """Delete, with all that belongs to them, those that are unchanged, not locked, and have no dead letter."""
        self.lock(())
        sql = """DELETE FROM {p}instances WHERE id = (SELECT id FROM {p}instances WHERE id = ? {unless_locked})
            AND revision = ? AND NOT EXISTS (SELECT 1 FROM {p}dead_letters WHERE instance = ?) RETURNING id"""
        ids = [id for row in rows for (id,) in self.query(sql, (row.id, row.revision, row.id))]
        self.remove_parts(ids)
        self.commit()
        return len(ids)

    def remove_parts(self, ids: Sequence[str]) -> None:
        for table in TABLES if ids else ():
            self.query(f"DELETE FROM {{p}}{table} WHERE instance {{in_texts}}", (dumps(ids),))

    def freeze(self) -> None:
        """From here on, see the database as it is now."""
        self.query("BEGIN")

    def create_schema(self) -> None:
        self.query("CREATE TABLE {p}migrations (version BIGINT PRIMARY KEY, applied_at BIGINT NOT NULL)")


class Store(ABC):
    """Threads may share a store. It connects when a session is first asked for, and again after `close` or a fork."""

    # How long a worker that is not notified may go without looking for other processes' work, in seconds.
    poll_interval: float
    notifies = False
    has_row_locks = False
    migrate: bool
    schema = "perdure"
    # The file, if the database is one.
    path: str | None = None
    cipher = Cipher()

    def use(self, cipher: Cipher) -> None:
        self.cipher = cipher

    @abstractmethod
    def session(self, connection: Any = None, timeout: float | None = None) -> Session:
        """With the caller's `connection`, the session joins that transaction and neither commits nor undoes it.

        `timeout` is the seconds that it waits for a connection, and for the answer to each statement.
        """

    @abstractmethod
    def close(self) -> None: ...

    def listen(self, wake: Wake) -> Callable[[], None]:
        """Call `wake` when another process has made work. Returns what ends this."""
        return lambda: None
