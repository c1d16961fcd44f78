"""PostgreSQL servers of the tests' own: one alone, a primary with its standby, and a pooler."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psycopg

from tests.servers import free_port, is_listening, program
from tests.waiting import until

_HOW = "install PostgreSQL (apt install postgresql, or brew install postgresql)"
# It refuses to run as root.
UNPRIVILEGED = {"user": "nobody"} if hasattr(os, "geteuid") and os.geteuid() == 0 else {}


def open_folder():
    folder = Path(tempfile.mkdtemp(prefix="perdure-"))
    if UNPRIVILEGED:
        shutil.chown(folder, **UNPRIVILEGED)
    return folder


class Postgres:
    def __init__(self, *settings):
        self.bin = Path(program("initdb", _HOW, *sorted(Path("/usr/lib/postgresql").glob("*/bin")))).resolve().parent
        self.folder, self.port, self.names = open_folder(), free_port(), count()
        self.settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=200", *settings]
        self.process, self.frozen = None, []

    def __enter__(self):
        initdb = [self.bin / "initdb", "-D", self.folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N"]
        subprocess.run([*initdb, "--locale=C"], check=True, capture_output=True, cwd=self.folder, **UNPRIVILEGED)
        self.start()
        return self

    def __exit__(self, *details):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        options = [word for setting in self.settings for word in ("-c", setting)]
        command = [self.bin / "postgres", "-D", self.folder, "-p", str(self.port), *options]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=self.folder, **UNPRIVILEGED)
        until(lambda: psycopg.pq.PGconn.ping(self.url().encode()) == psycopg.pq.Ping.OK, 120)

    def crash(self):
        """An immediate shutdown, after which it has to recover from its log."""
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)
            while self.frozen:
                with suppress(ProcessLookupError):
                    os.kill(self.frozen.pop(), signal.SIGCONT)
            self.process.wait()

    def freeze(self):
        """Stop all its processes until `crash`. The system still takes connections for it, and nothing answers."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            self.process.send_signal(signal.SIGSTOP)
            children = connection.execute("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()").fetchall()
        self.frozen = [self.process.pid, *(pid for (pid,) in children)]
        for pid in self.frozen:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)

    def follow(self, primary):
        """Drop what it has, and start as a streaming standby."""
        self.crash()
        shutil.rmtree(self.folder)
        self.folder = open_folder()
        copy = [self.bin / "pg_basebackup", "-D", self.folder, "-d", primary.url(), "-R", "-N", "-c", "fast"]
        subprocess.run(copy, check=True, capture_output=True, cwd=self.folder, **UNPRIVILEGED)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def execute(self, sql):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_name(self):
        return f"test{next(self.names)}"

    def new_database(self):
        name = self.new_name()
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop(self, name):
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Cluster:
    """A primary and its standby. Replication is synchronous, so a failover loses no acknowledged commit."""

    def __init__(self, *settings):
        settings = ("wal_keep_size=512MB", "wal_retrieve_retry_interval=100ms", *settings)
        self.servers = self.primary, self.standby = Postgres(*settings), Postgres(*settings)

    def __enter__(self):
        with ExitStack() as stack:
            stack.push(self.standby)
            stack.enter_context(self.primary)
            self.renew_standby()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *details):
        self.stack.close()

    def url(self):
        return url_of(*self.servers)

    def renew_standby(self):
        # The copy is made first, so that once it is promoted it does not wait for a standby of its own.
        self.standby.follow(self.primary)
        self.primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.primary.execute("SELECT pg_reload_conf()")
        self.await_standby()

    def await_standby(self):
        """Wait until commits wait for the standby, and it has all that came before."""
        synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        until(lambda: self.primary.execute(synchronous), 120)
        [(position,)] = self.primary.execute("SELECT pg_current_wal_flush_lsn()")
        until(lambda: self.primary.execute(f"{synchronous} AND replay_lsn >= '{position}'"), 120)

    def promote(self):
        """The servers change roles. The old primary is left as it is, until `renew_standby`."""
        assert self.standby.execute("SELECT pg_promote(true, 120)") == [(True,)]
        self.primary, self.standby = self.standby, self.primary


def url_of(*servers):
    """A URL that lists servers, or proxies that stand before them."""
    return f"postgresql://postgres@{','.join(f'127.0.0.1:{each.port}' for each in servers)}/postgres"


@contextmanager
def pooler(postgres):
    """PgBouncer in transaction mode. It gives its port."""
    binary, folder, port = program("pgbouncer", "apt install pgbouncer", "/usr/sbin"), open_folder(), free_port()
    (folder / "users").write_text('"postgres" ""')
    settings = f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users"
    settings += "\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1"
    (folder / "ini").write_text(f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\n{settings}\n")
    with subprocess.Popen([binary, "ini"], cwd=folder, stderr=subprocess.DEVNULL, **UNPRIVILEGED) as process:
        try:
            until(lambda: is_listening(port))
            yield port
        finally:
            process.kill()
            shutil.rmtree(folder)
