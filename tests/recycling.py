"""One PostgreSQL database that test after test finds migrated and empty.

Creating, migrating and dropping a database costs the server several times what most tests do.
"""

from contextlib import contextmanager

import psycopg

import perdure

# A row's xmin changes when it is written, so these show any change to the schema, the rights or the statistics.
_CATALOGS = ("pg_namespace", "pg_class", "pg_attrdef", "pg_constraint", "pg_rewrite", "pg_trigger", "pg_proc")
_SHAPE = " UNION ALL ".join(
    [
        *(f"SELECT sum(xmin::text::int8)::text FROM {table}" for table in (*_CATALOGS, "perdure.migrations")),
        "SELECT sum(reltuples::int8)::text FROM pg_class",
        """SELECT row(datallowconn, datconnlimit, datacl, setconfig)::text
            FROM pg_database LEFT JOIN pg_db_role_setting ON setdatabase = oid WHERE datname = current_database()""",
    ]
)
_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'perdure' AND tablename <> 'migrations'"
_LARGEST = "SELECT max(pg_relation_size(oid)) FROM pg_class WHERE relnamespace = 'perdure'::regnamespace"
# Deleted rows stay in the files. The planner takes a new table to have ten pages, so up to there it sees no change.
_MAX_BYTES = 10 * 8192


class Recycler:
    """A database in which a test changed anything but a few rows is dropped, and the next test gets a new one."""

    def __init__(self, server):
        self.server, self.spare = server, None

    @contextmanager
    def database(self):
        name, self.spare = self.spare or self._create(), None
        yield self.server.url(name)
        # Under a new name, it is out of reach of any thread or process that the test left behind.
        renamed = self.server.new_name()
        with psycopg.connect(self.server.url(), autocommit=True) as admin:
            admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])
            try:
                admin.execute(f"ALTER DATABASE {name} RENAME TO {renamed}")
            except psycopg.errors.ObjectInUse:
                self.server.drop(name)
                return
        if self._empty(renamed):
            self.spare = renamed
        else:
            self.server.drop(renamed)

    def _create(self):
        url = self.server.new_database()
        with perdure.Engine(url) as engine:
            engine.list()
        with psycopg.connect(url) as connection:
            self.shape = connection.execute(_SHAPE).fetchall()
            self.tables = [f"perdure.{table}" for (table,) in connection.execute(_TABLES)]
            assert self._delete_rows(connection) == 0, "the migrations leave rows that recycling would lose"
            return connection.info.dbname

    def _empty(self, name):
        """Whether the database is now as `_create` left it."""
        try:
            with psycopg.connect(self.server.url(name)) as connection:
                if connection.execute(_SHAPE).fetchall() != self.shape:
                    return False
                if connection.execute(_LARGEST).fetchone()[0] > _MAX_BYTES:
                    return False
                self._delete_rows(connection)
        except psycopg.Error:
            return False
        return True

    def _delete_rows(self, connection):
        cursor = connection.execute("; ".join(f"DELETE FROM {table}" for table in self.tables))
        count = cursor.rowcount
        while cursor.nextset():
            count += cursor.rowcount
        return count
