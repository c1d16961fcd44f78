"""Commands and workers on the project's real database, which starts empty. `manage.py shell` runs these."""

import gzip
import io
import json
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import TestCase, mock, skipUnless

from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.test import override_settings

import perdure
from perdure.django import engine, orm
from perdure.django.engines import for_commands
from tests.django_app.desk.flows import hooks
from tests.django_app.desk.models import Note
from tests.django_app.projects import ROOT
from tests.waiting import until, working

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
on_postgres = skipUnless(connection.vendor == "postgresql", "needs PostgreSQL")
on_sqlite = skipUnless(connection.vendor == "sqlite", "needs SQLite")


def manage(*arguments, status=0):
    ended = 0
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        try:
            call_command(*arguments)
        except SystemExit as end:
            ended = end.code
    assert ended == status, printed.getvalue()
    return printed.getvalue()


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def database(**changes):
    connection.close()
    with mock.patch.dict(connection.settings_dict, changes), override_settings(PERDURE=settings.PERDURE):
        try:
            yield
        finally:
            connection.close()


@contextmanager
def worker(max_connections=3, **options):
    given = {"MAX_CONNECTIONS": max_connections, "OPTIONS": settings.PERDURE["OPTIONS"] | options}
    with override_settings(PERDURE=settings.PERDURE | given), for_commands() as own, working(own):
        yield own


def setUpModule():
    assert "manage.py migrate" in manage("perdure", "start", "door", status=1)
    manage("migrate", "--run-syncdb")


class Case(TestCase):
    def setUp(self):
        manage("flush", "--noinput")
        Note.objects.create(text="go")
        self.addCleanup(hooks.clear)


class Commands(Case):
    def test_they_use_the_tables_and_flush_empties_those(self):
        engine.start("every", "e")
        manage("perdure", "worker", "--until-idle")
        assert json.loads(manage("perdure", "show", "e", "--json"))["state"] == "done"
        assert "'f'" in manage("perdure", "show", "f", status=1)
        for answer, left in (("no", 2), ("yes", 0)):
            with mock.patch("builtins.input", return_value=answer):
                manage("flush")
            assert len(engine.list()) == left

    @on_sqlite
    def test_migrate_upgrades_the_tables_of_an_earlier_release(self):
        Path("old.db").write_bytes(gzip.decompress((ROOT / "tests/compatibility/format-1.sqlite.gz").read_bytes()))
        with database(NAME="old.db"):
            self.assertRaisesRegex(perdure.StoreError, "schema version 1", engine.list)
            manage("migrate")
        with perdure.Engine("sqlite:///old.db", migrate=False) as own:
            assert own.list()

    def test_a_guard_that_only_answers_a_question_leaves_no_connection_open(self):
        engine.start("every", "e")
        connection.close()
        with for_commands() as own:
            assert (own.can("e", "KNOCK").reason.state, connection.connection) == ("plain", None)

    @on_postgres
    def test_they_take_the_role_that_django_does(self):
        role = f"owner of {connection.settings_dict['NAME']}"
        sql(f'CREATE ROLE "{role}" SUPERUSER; CREATE ROLE "not {role}" LOGIN NOINHERIT IN ROLE "{role}"')
        with database(USER=f"not {role}", OPTIONS={"assume_role": role}):
            manage("migrate")
            assert "shut" in manage("perdure", "start", "door")


class Application(Case):
    @on_postgres
    def test_a_persistent_connection_that_only_the_engine_uses_is_replaced_once_it_is_cut(self):
        engine.start("door", "d")
        with closing(connection.copy()) as other:
            other.cursor().execute(f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
        self.assertRaises(perdure.StoreError, engine.get, "d")
        assert engine.get("d").state == "shut"

    @on_postgres
    def test_sends_outside_a_transaction_wait_their_turn_whatever_the_isolation_level(self):
        def send(_):
            with closing(connection):
                return [engine.send("h", "COUNT") for _ in range(10)]

        engine.start("hooked", "h", {"notes": 0})
        with database(OPTIONS={"isolation_level": 4}), ThreadPoolExecutor(3) as threads:
            list(threads.map(send, range(3)))
        assert engine.get("h").context["notes"] == 30

    @on_sqlite
    def test_an_error_names_the_database(self):
        with database(OPTIONS={"timeout": 0}), closing(sqlite3.connect(connection.settings_dict["NAME"])) as other:
            other.execute("BEGIN IMMEDIATE")
            for around in (nullcontext, transaction.atomic):
                with self.assertRaisesRegex(perdure.ConflictError, "^the database 'default': .* locked"), around():
                    engine.start("door")


class Workers(Case):
    @on_postgres
    def test_every_kind_of_function_works_after_the_connections_were_cut(self):
        with subprocess.Popen([sys.executable, "-m", "django", "perdure", "worker"]) as process:
            try:
                for name in "abc":
                    engine.start("every", name, {"name": name})
                    engine.result(name, 30)
                    assert not engine.dead_letters()
                    # Django would keep these for ever, since CONN_MAX_AGE is None.
                    until(lambda: not sql(f"SELECT {OTHERS} AND query LIKE '%desk_note%'"))
                    assert sql(f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
                assert Note.objects.count() == 1 + 3 * 5
            finally:
                process.terminate()
        assert process.returncode == 0

    @on_postgres
    def test_functions_hold_no_more_connections_than_the_setting_allows(self):
        engine.start("crowd", "c")
        manage("perdure", "worker", "--until-idle")
        crowd = engine.get("c")
        # A closed connection's server process may take a moment to end. With no bound there would be 40.
        assert crowd.state == "done" and 2 <= crowd.context["notes"] <= 6

    @on_postgres
    def test_an_update_that_loses_its_connection_is_retried(self):
        statements = ["SELECT 1", "SELECT pg_terminate_backend(pg_backend_pid())"]
        hooks["finish"] = lambda it: sql(statements.pop() if statements else "SELECT 1")
        engine.send("h", "WORK", start="hooked")
        with self.assertLogs("perdure") as logs, worker(retry=perdure.Retry(base_delay=1)):
            until(lambda: (it := engine.get("h")).incident or it.state == "done")
        assert engine.get("h").state == "done" and "will be retried" in logs.output[0]

    @on_sqlite
    def test_an_update_does_not_wait_for_the_workers_own_lock(self):
        def overtaken_until_locked(it):
            with closing(sqlite3.connect(connection.settings_dict["NAME"], timeout=0)) as other:
                try:
                    return other.executescript("UPDATE perdure_instances SET revision = revision + 1")
                except sqlite3.OperationalError:
                    pass
            with transaction.atomic():
                counts.append(Note.objects.count())
            Note.objects.create(text="written")

        hooks["finish"], counts = overtaken_until_locked, []
        engine.send("h", "WORK", start="hooked")
        with database(OPTIONS={"timeout": 60, "transaction_mode": "IMMEDIATE"}), self.assertLogs("perdure"), worker():
            incident = until(lambda: engine.get("h").incident)
        assert counts == [1] and "move the write to an action" in incident.error["message"]

    def test_functions_that_wait_for_results_leave_connections_for_that_work(self):
        def start_and_wait(it):
            engine.start("every", "awaited")
            engine.result("awaited", 30)

        hooks["work"] = start_and_wait
        engine.send("h", "WORK", start="hooked")
        with worker(max_connections=1):
            engine.result("h", 20)
        assert engine.get("awaited").state == "done"

    def test_attempts_that_are_given_up_while_they_wait_to_connect_go_no_further(self):
        ended, may_end = set(), threading.Event()

        def write(it):
            if it.name == "hog":
                Note.objects.create(text="hog")
                may_end.wait(30)
                return
            try:
                Note.objects.create(text=it.name)
            finally:
                ended.add(it.name)

        hooks["work"], events = write, {"plain": "WORK", "async": "AWAIT"}
        self.enterContext(mock.patch.object(orm, "_PATIENCE", 0.05))
        with self.assertLogs("perdure") as logs, worker(1) as own:
            own.send("hog", "WORK", start="hooked", input={"name": "hog"})
            until(Note.objects.filter(text="hog").exists)
            for count, (name, event) in enumerate(events.items(), 1):
                own.send(name, event, start="hooked", input={"name": name})
                until(lambda: sum("MAX_CONNECTIONS" in each for each in logs.output) == count)  # noqa: B023
                own.send(name, "LEAVE")
            may_end.set()
            until(lambda: ended == events.keys())
            own.send("next", "WORK", start="hooked", input={"name": "next"})
            own.result("next", 30)
        assert {each.text for each in Note.objects.all()} == {"go", "hog", "next"}
