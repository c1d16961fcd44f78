"""Running a Django project in processes of its own, since a process has only one set of settings."""

import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[2]


def environment(url, **more):
    """Both projects are on PostgreSQL if `PGDATABASE` is set, and otherwise on SQLite."""
    given = {name: it for name, it in os.environ.items() if not name.startswith(("PG", "PYTEST_", "DJANGO_"))}
    if url.startswith("postgresql"):
        it = urlsplit(url)
        given |= {"PGHOST": it.hostname, "PGPORT": str(it.port), "PGUSER": it.username, "PGDATABASE": it.path[1:]}
    return given | more


def run(arguments, cwd, env, status=0):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
