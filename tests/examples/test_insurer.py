import shutil

import pytest

from tests.django_app.projects import ROOT, environment, run


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT / "examples/insurer", tmp_path / "insurer", ignore=shutil.ignore_patterns("*.db*"))


@pytest.mark.parametrize(
    ("runner", "passed"),
    [(["manage.py", "test"], "Ran 8 tests"), (["-m", "pytest"], "8 passed")],
    ids=["manage", "pytest"],
)
def test_its_own_tests_pass(project, url, runner, passed):
    assert passed in run(runner, project, environment(url))


def test_its_migrations_are_up_to_date(project):
    assert "No changes" in run(["manage.py", "makemigrations", "--check"], project, environment("sqlite://"))
