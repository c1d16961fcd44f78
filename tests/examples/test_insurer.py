import shutil

import pytest

from tests.django_app.projects import ROOT, environment, run

# Django is slow to start, so one process runs both commands.
COMMANDS = "from django.core.management import call_command as run; run('makemigrations', '--check'); run('test')"


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT / "examples/insurer", tmp_path / "insurer", ignore=shutil.ignore_patterns("*.db*"))


def test_its_migrations_are_up_to_date_and_its_own_tests_pass(project, url):
    printed = run(["manage.py", "shell", "-c", COMMANDS], project, environment(url))
    assert "No changes" in printed and "Ran 8 tests" in printed


def test_its_own_tests_pass_under_pytest(project, url):
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_django.plugin,pytest_perdure"}
    assert "8 passed" in run(["-m", "pytest"], project, environment(url, **plugins))
