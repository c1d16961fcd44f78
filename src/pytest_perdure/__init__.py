"""perdure's fixtures for pytest.

pytest imports this in every project that has perdure installed. So it lies outside the package `perdure`, imports that
only inside a fixture, and has no hook, option or fixture that acts by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import pytest

if TYPE_CHECKING:
    from perdure import Machine, VirtualEngine
    from perdure.testing import VirtualClock


@pytest.fixture
def perdure_url(tmp_path_factory: "pytest.TempPathFactory") -> str:
    """The URL of the test's empty database, which is a SQLite file. Override it to use another."""
    return f"sqlite:///{quote(str(tmp_path_factory.mktemp('perdure') / 'perdure.db'))}"


@pytest.fixture
def perdure_clock() -> "VirtualClock":
    """The clock of the test's engines, which starts on 2030-01-01 UTC. Override it to start at another time."""
    from perdure.testing import VirtualClock

    return VirtualClock("2030-01-01")


@pytest.fixture
def perdure_engine(perdure_url: str, perdure_clock: "VirtualClock") -> Iterator[Callable[..., "VirtualEngine"]]:
    """Call it with machines and `Engine`'s options, for a `VirtualEngine` that is closed after the test."""
    from perdure import VirtualEngine

    def make(*machines: "Machine", **options: Any) -> VirtualEngine:
        return engines.enter_context(VirtualEngine(perdure_url, machines, **{"clock": perdure_clock, **options}))

    with ExitStack() as engines:
        yield make
