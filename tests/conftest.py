import gc
import inspect
import threading

import pytest

import perdure
from perdure.testing import VirtualClock
from tests.engine.charts import Gate
from tests.ordering import spread
from tests.postgres import Postgres
from tests.recycling import Recycler


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        spread(items)
    for item in items:
        if item.get_closest_marker("long"):
            item.add_marker(pytest.mark.timeout(600))
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_configure():
    # At the default of 700 new objects, a test with thousands of instances spends a tenth of its time collecting.
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    # Walking all that the libraries and the earlier tests have left would make each full collection a long pause.
    gc.collect()
    gc.freeze()
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    Gate.any_expired = threading.Event()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    finally:
        if Gate.any_expired.is_set():
            pytest.fail("a gate was not opened in time")


@pytest.fixture(scope="session")
def postgres():
    with Postgres("fsync=off", "full_page_writes=off") as server:  # no test cuts the power
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.new_database()
    yield url
    postgres.drop(url.rpartition("/")[2])


@pytest.fixture(scope="session")
def recycler(postgres):
    return Recycler(postgres)


@pytest.fixture
def migrated_postgres_url(recycler):
    """A database that has the engine's tables and no rows. It costs far less than a new one."""
    with recycler.database() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    """An empty database. A test that asks for one runs on every store.

    A test that takes `engines` and names no URL among its arguments may find the engine's tables already made.
    """
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/perdure.db"
    names_url = "url" in inspect.signature(request.function).parameters or "postgres_url" in request.fixturenames
    is_recycled = "engines" in request.fixturenames and not names_url
    return request.getfixturevalue("migrated_postgres_url" if is_recycled else "postgres_url")


@pytest.fixture
def clock():
    return VirtualClock("2030-01-01")


@pytest.fixture
def engines(url):
    """Makes engines on one database. Failures are retried at once and twice, unless a test says otherwise."""
    made = []

    def make(*machines, **options):
        options.setdefault("retry", perdure.Retry(max_retries=2, base_delay=0))
        made.append(perdure.Engine(url, machines, **options))
        return made[-1]

    yield make
    for engine in made:
        engine.close()
