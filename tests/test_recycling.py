"""The tests' own promise that a recycled database carries nothing over."""

import psycopg
import pytest

import perdure
from tests.engine.charts import counter


def oid_of(url):
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT oid FROM pg_database WHERE datname = current_database()").fetchone()


def test_rows_locks_and_connections_do_not_reach_the_next_test(recycler):
    recycler.spare = None  # A used one could be about to outgrow its limit.
    with recycler.database() as first, perdure.Engine(first, [counter()]) as engine:
        engine.send("c", "ADD", "e", start="counter")
        oid, left_open = oid_of(first), psycopg.connect(first)
        left_open.execute("LOCK TABLE perdure.instances")
    with left_open, recycler.database() as second, perdure.Engine(second, [counter()]) as engine:
        assert (oid_of(second), engine.list()) == (oid, [])
        assert engine.send("c", "ADD", "e", start="counter").outcome == "applied"
        with pytest.raises(psycopg.OperationalError):
            left_open.execute("SELECT 1")
        with pytest.raises(psycopg.OperationalError, match="does not exist"):
            psycopg.connect(first)


@pytest.mark.parametrize(
    "change",
    [
        "CREATE TABLE own (id TEXT)",
        "DROP SCHEMA perdure CASCADE",
        "INSERT INTO perdure.migrations VALUES (999, 0)",
        "INSERT INTO perdure.limits SELECT n, '' FROM generate_series(1, 5000) n",
        "ANALYZE perdure.instances",
        "ALTER DATABASE {} SET work_mem = '1MB'",
    ],
)
def test_a_database_that_was_changed_is_not_used_again(recycler, change):
    with recycler.database() as url, psycopg.connect(url, autocommit=True) as connection:
        connection.execute(change.format(connection.info.dbname))
    assert recycler.spare is None
