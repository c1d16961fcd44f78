"""`perdure.django`, through `manage.py`. Django is slow to start, so each process runs many cases."""

import os

import pytest

import perdure
from tests.django_app.projects import ROOT, environment, run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a b%20?.db"


@pytest.fixture
def manage(url, file):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = environment(
        url, DJANGO_SETTINGS_MODULE="tests.django_app.desk.settings", DESK_FILE=str(file), PYTHONPATH=path
    )
    return lambda *arguments: run(["-m", "django", *arguments], file.parent, env)


def test_a_projects_tests_run_in_parallel_and_leave_the_real_database_alone(manage, url, file):
    assert "\nOK" in manage("test", "tests.django_app.desk.cases", "--parallel", "2", "--noinput")
    assert not file.exists() or file.stat().st_size == 0
    with (
        perdure.Engine(url if url.startswith("postgresql") else file, schema="flows", migrate=False) as engine,
        pytest.raises(perdure.StoreError, match="version 0.*manage.py migrate"),
    ):
        engine.list()


@pytest.mark.long
def test_commands_and_workers_on_the_real_database(manage):
    printed = manage("shell", "-c", "from unittest import main; main('tests.django_app.desk.live', argv=['live'])")
    assert "\nOK" in printed and "Ran 0" not in printed
