"""The database of a fault run, with the faults that it can be dealt, and plain SQL on it."""

import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager

import psycopg

from tests.postgres import Cluster, url_of
from tests.proxy import Proxy

DRIVER_ERRORS = (psycopg.OperationalError, sqlite3.OperationalError)
_OLD_TRANSACTIONS = """SELECT (now() - xact_start)::text, state, wait_event, left(query, 200) FROM pg_stat_activity
    WHERE xact_start < now() - interval '30s'"""


def connect(url):
    """A connection of the application's own."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)
        connection.execute("PRAGMA synchronous = FULL")
        return connection
    return psycopg.connect(url, target_session_attrs="read-write")


class Store:
    """`url` is for the processes that faults are aimed at, and `direct_url` for those that watch."""

    def query(self, sql):
        with closing(connect(self.direct_url)) as connection:
            cursor = connection.execute(sql)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
            return rows

    def schema_version(self):
        return self.query(f"SELECT max(version) FROM {self.prefix}migrations")[0][0]

    def tables(self):
        """All the engine's tables by name, whichever it has, each with its rows as dicts."""
        with closing(connect(self.direct_url)) as connection:
            for (name,) in connection.execute(self.table_names).fetchall():
                cursor = connection.execute(f"SELECT * FROM {self.prefix}{name}")
                columns = [column[0] for column in cursor.description]
                yield name, [dict(zip(columns, row, strict=True)) for row in cursor]


class Sqlite(Store):
    prefix, absent_faults, has_one_lock = "perdure_", ("restarts", "failovers", "silences"), True
    table_names = "SELECT substr(name, 9) FROM sqlite_master WHERE type = 'table' AND name LIKE 'perdure%'"

    def __init__(self, folder):
        self.path = folder / "perdure.db"
        self.url = self.direct_url = self.released_url = f"sqlite:///{self.path}"

    def sizes(self):
        log = self.path.with_name(f"{self.path.name}-wal")
        return {"database": self.path.stat().st_size, "its log": log.stat().st_size}

    def suspects(self):
        return []


class Postgres(Store):
    prefix, absent_faults, has_one_lock = "perdure.", (), False
    table_names = "SELECT tablename FROM pg_tables WHERE schemaname = 'perdure'"

    def __init__(self, cluster, proxies):
        self.cluster, self.proxies = cluster, proxies
        self.url, self.direct_url = url_of(*proxies), cluster.url()
        # The released version would stay on a standby.
        self.released_url = f"{self.url}?target_session_attrs=read-write"

    def sizes(self):
        sql = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
            WHERE relkind = 'r' AND relnamespace = 'perdure'::regnamespace"""
        return {"database": int(self.query(sql)[0][0])}

    def suspects(self):
        return [f"{each} is open" for each in self.query(_OLD_TRANSACTIONS)]

    def restart(self):
        """Like `fail_over`, it returns when the outage ended."""
        self.cluster.primary.crash()
        self.cluster.primary.start()
        self.cluster.await_standby()
        return time.monotonic()

    def fail_over(self):
        self.cluster.primary.crash()
        self.cluster.promote()
        ended = time.monotonic()
        self.cluster.renew_standby()
        return ended

    def silence(self):
        """New connections work, so this is no outage. What the old ones hold arrives when the spell ends."""
        for proxy in self.proxies:
            proxy.silence()

    def resume(self):
        for proxy in self.proxies:
            proxy.resume()


@contextmanager
def sqlite(folder):
    yield Sqlite(folder)


@contextmanager
def postgres(folder):
    # A crash resets the counts that start a vacuum, and here crashes come about as often as it would look at those.
    # Frequent checkpoints keep a recovery short.
    with Cluster("fsync=on", "autovacuum_naptime=5s", "checkpoint_timeout=30s") as cluster, ExitStack() as stack:
        yield Postgres(cluster, [stack.enter_context(Proxy(server.port)) for server in cluster.servers])


STORES = {"sqlite": sqlite, "postgres": postgres}
