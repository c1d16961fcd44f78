"""The package as users install it, each time in an empty environment and with the newest dependencies that it allows.

These download packages, so `.ci/run` adds them to the others.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.conftest import postgres, postgres_url  # noqa: F401
from tests.hosts.temporal.real import serving
from tests.sources.conftest import amqp, kafka, moto, rabbitmq, sqs  # noqa: F401

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
UV = [sys.executable, "-m", "uv"]
SERVERS = {"kafka": "kafka", "postgres": "postgres_url", "rabbitmq": "amqp", "sqs": "sqs", "temporalio": "temporal"}

pytestmark = pytest.mark.xdist_group("rabbitmq")


def run(*command, cwd):
    """No setting of the caller's may bring in the source tree, or name a database."""
    env = {name: it for name, it in os.environ.items() if not name.startswith(("PYTHON", "PERDURE_", "DATABASE_URL"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Gives the folder of the new environment's programs."""
    run(*UV, "venv", "--python", sys.executable, "env", cwd=folder)
    run(*UV, "pip", "install", "--python", folder / "env", requirement, cwd=folder)
    return folder / "env" / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)  # by way of the sdist
    [built] = folder.glob("*.whl")
    return built.as_uri()


@pytest.fixture
def repository(tmp_path):
    """A repository of the files as they are now, so that it lacks whatever git ignores."""
    git = ["git", "--git-dir", folder := tmp_path / "perdure.git"]
    run(*git, "init", "--bare", cwd=tmp_path)
    run(*git, "--work-tree", ROOT, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=perdure", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run(*git, "--work-tree", ROOT, *author, "commit", "--message", "Everything", cwd=ROOT)
    return f"git+{folder.as_uri()}"


@pytest.fixture
def temporal():
    with serving() as server:
        yield server.address


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_it_installs_and_runs_the_demo(source, request, tmp_path):
    programs = install(f"perdure @ {request.getfixturevalue(source)}", tmp_path)
    assert "order-1 is shipped: 3 requests, 1 charge of $42.00\n" in run(programs / "perdure", "demo", cwd=tmp_path)


@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_works_alone(extra, wheel, request, tmp_path):
    programs = install(f"perdure[{extra}] @ {wheel}", tmp_path)
    servers = [request.getfixturevalue(SERVERS[extra])] if extra in SERVERS else []
    addresses = [getattr(server, "url", server) for server in servers]
    run(programs / "python", ROOT / ".ci" / "extras.py", extra, *addresses, cwd=tmp_path)
