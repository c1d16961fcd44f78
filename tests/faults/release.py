"""The released version's part in a fault run: its code, the upgrade from it, and a process that is never replaced."""

import os
import signal
import subprocess
import time
from itertools import count
from pathlib import Path

import perdure
from tests.faults import lives
from tests.faults.retention import Retention

COMMIT = "6983e3e04525a0353a17f736549ccd0af46eaffd"
ROOT = Path(__file__).parents[2]


def is_in_history():
    """A shallow clone or a source archive lacks it."""
    return subprocess.run(f"git cat-file -e {COMMIT}:src", shell=True, cwd=ROOT, capture_output=True).returncode == 0


def unpack(folder):
    """Returns the path to import it from."""
    archive = subprocess.run(["git", "archive", COMMIT, "src"], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


def die_upgrading(url, share):
    """Begin the upgrade, and be killed once that share of its statements has run, or else just before its commit."""
    from perdure.engine.store import postgres, schema, sqlite

    left = share * sum(map(len, schema.MIGRATIONS[1:])) if share < 1 else float("inf")
    session = sqlite.SqliteSession if url.startswith("sqlite") else postgres.PostgresSession
    query = session.query

    def query_and_die(self, sql, *arguments, **options):
        nonlocal left
        rows = query(self, sql, *arguments, **options)
        left -= sql.startswith(("CREATE", "ALTER"))
        if left <= 0 or sql.startswith("INSERT INTO {p}migrations"):
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    session.query = query_and_die
    perdure.Engine(url).count()


def straggle(url, logs):
    """Go on sending and purging to the end, when the data is encrypted. Any error will do, but no harm."""
    engine, retention = perdure.Engine(url, [lives.chart()]), Retention(url, logs)
    for each in (engine, retention.engine):
        each.list()  # It could not open the database after the upgrade.
    logs.released_errors.note("none")
    for number in count():
        time.sleep(0.3)
        try:
            if number % 10 == 0 and retention.advance():
                retention.engine.purge(0, chart="account")
            lives.touch(engine, logs, 0, number)
        except Exception as error:
            logs.released_errors.note(type(error).__name__)
