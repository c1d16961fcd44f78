"""`perdure.django`, through `manage.py`."""

import gzip
import json
import os
import subprocess
import sys

import psycopg
import pytest

import perdure
from tests.django_app.projects import ROOT, environment, run
from tests.waiting import until

IMPORTS = "from django.db import connection; from perdure.django import engine; import perdure\n"
ORM = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


class Desk:
    def __init__(self, url, folder):
        self.url, self.folder, self.file = url, folder, folder / "a b%20?.db"
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        module = "tests.django_app.desk.settings"
        self.env = environment(url, DJANGO_SETTINGS_MODULE=module, DESK_FILE=str(self.file), PYTHONPATH=path)

    def manage(self, *arguments, status=0, **env):
        return run(["-m", "django", *arguments], self.folder, self.env | env, status)

    def shell(self, code):
        return self.manage("shell", "-v", "0", "-c", IMPORTS + code)

    def engine(self):
        return perdure.Engine(self.url if "PGDATABASE" in self.env else self.file, schema="flows", migrate=False)


@pytest.fixture
def desk(url, tmp_path):
    return Desk(url, tmp_path)


@pytest.fixture
def on_postgres(postgres_url, tmp_path):
    desk = Desk(postgres_url, tmp_path)
    desk.manage("migrate", "--run-syncdb")
    return desk


def test_a_projects_tests_run_in_parallel_and_leave_the_real_database_alone(desk):
    assert "\nOK" in desk.manage("test", "tests.django_app.desk.cases", "--parallel", "2", "--noinput")
    assert not desk.file.exists() or desk.file.stat().st_size == 0
    with desk.engine() as engine, pytest.raises(perdure.StoreError, match="version 0.*manage.py migrate"):
        engine.list()


def test_migrate_makes_the_tables_the_commands_use_them_and_flush_empties_them(desk):
    assert "manage.py migrate" in desk.manage("perdure", "start", "door", status=1)
    desk.manage("migrate", "--run-syncdb")
    desk.shell("from tests.django_app.desk.models import Note; Note(text='go').save(); engine.start('every', 'e')")
    desk.manage("perdure", "worker", "--until-idle")
    assert json.loads(desk.manage("perdure", "show", "e", "--json"))["state"] == "done"
    assert "'f'" in desk.manage("perdure", "show", "f", status=1)
    command = [sys.executable, "-m", "django", "flush"]
    for answer, left in (("no", 2), ("yes", 0)):
        subprocess.run(command, cwd=desk.folder, env=desk.env, input=answer, text=True, check=True, capture_output=True)
        with desk.engine() as engine:
            assert len(engine.list()) == left


def test_migrate_upgrades_the_tables_of_an_earlier_release(tmp_path):
    desk = Desk("sqlite://", tmp_path)
    desk.file.write_bytes(gzip.decompress((ROOT / "tests/compatibility/format-1.sqlite.gz").read_bytes()))
    assert "schema version 1" in desk.manage("shell", "-c", IMPORTS + "engine.list()", status=1)
    desk.manage("migrate")
    with desk.engine() as engine:
        assert engine.list()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"CHART": []}, "unknown key 'CHART'; did you mean 'CHARTS'"),
        ({"CHARTS": ["nowhere.door"]}, "'nowhere.door', which cannot be imported"),
        ({"CHARTS": ["json.loads"]}, "is no chart"),
        ({"OPTIONS": {"url": "sqlite://"}}, "unknown key 'url'"),
        ({"DATABASE": "other"}, "DATABASES does not have"),
    ],
)
def test_a_bad_setting_fails_the_system_check(tmp_path, given, message):
    assert message in Desk("sqlite://", tmp_path).manage("check", status=1, DESK_PERDURE=json.dumps(given))


def test_every_kind_of_function_works_after_the_connections_were_cut(on_postgres):
    desk, command = on_postgres, [sys.executable, "-m", "django", "perdure", "worker"]
    with (
        psycopg.connect(desk.url, autocommit=True) as admin,
        subprocess.Popen(command, cwd=desk.folder, env=desk.env, stderr=subprocess.DEVNULL) as worker,
    ):
        try:
            admin.execute("INSERT INTO desk_note (text) VALUES ('go')")
            for name in "abc":
                desk.shell(f"engine.start('every', '{name}', {{'name': '{name}'}})")
                with desk.engine() as engine:
                    engine.result(name, 30)
                    assert not engine.dead_letters()
                # Django would keep these for ever, since CONN_MAX_AGE is None.
                until(lambda: not admin.execute(f"SELECT {ORM} AND query LIKE '%desk_note%'").fetchall())
                assert admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {ORM}").fetchall()
            assert admin.execute("SELECT count(*) FROM desk_note").fetchone() == (1 + 3 * 5,)
        finally:
            worker.terminate()
    assert worker.returncode == 0


def test_functions_hold_no_more_connections_than_the_setting_allows(on_postgres):
    on_postgres.shell("engine.start('crowd', 'c')")
    on_postgres.manage("perdure", "worker", "--until-idle")
    with on_postgres.engine() as engine:
        crowd = engine.get("c")
    # A closed connection's server process may take a moment to end. With no bound there would be 40.
    assert crowd.state == "done" and 2 <= crowd.context["notes"] <= 6


def test_a_guard_that_only_answers_a_question_leaves_no_connection_open(tmp_path):
    desk = Desk("sqlite://", tmp_path)
    printed = desk.shell("""
from django.core.management import call_command
from perdure.django.engines import for_commands
from tests.django_app.desk.models import Note
call_command("migrate", run_syncdb=True, verbosity=0)
Note(text="go").save()
engine.start("every", "e")
connection.close()
print(for_commands().can("e", "KNOCK").reason.state, connection.connection)""")
    assert printed.split() == ["plain", "None"]


def test_a_worker_takes_the_role_that_django_does(postgres_url, tmp_path):
    desk, role = Desk(postgres_url, tmp_path), f"owner of {postgres_url.rpartition('/')[2]}"
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f'CREATE ROLE "{role}" SUPERUSER; CREATE ROLE "not {role}" LOGIN NOINHERIT IN ROLE "{role}"')
    desk.env |= {"PGUSER": f"not {role}", "DESK_OPTIONS": json.dumps({"assume_role": role})}
    desk.manage("migrate")
    assert "shut" in desk.manage("perdure", "start", "door")


def test_a_persistent_connection_that_only_the_engine_uses_is_replaced_once_it_is_cut(on_postgres):
    printed = on_postgres.shell(f"""
engine.start("door", "d")
with connection.copy().cursor() as cursor:
    cursor.execute("SELECT pg_terminate_backend(pid, 5000) {ORM}")
try:
    engine.get("d")
except perdure.StoreError:
    print("failed")
print(engine.get("d").state)""")
    assert printed.split() == ["failed", "shut"]
