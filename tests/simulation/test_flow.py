"""Flow control, under faults that a seed decides."""

import pytest

from tests.simulation import internals
from tests.simulation.flow import FlowSimulation
from tests.simulation.simulation import BrokenGuaranteeError, simulate
from tests.simulation.test_simulation import SEEDS


@pytest.fixture
def on_sqlite(tmp_path_factory):
    return lambda seed: simulate(seed, f"sqlite:///{tmp_path_factory.mktemp('seed')}/perdure.db", kind=FlowSimulation)


@pytest.mark.parametrize("seed", SEEDS)
def test_limits_and_turns_hold(on_sqlite, seed):
    assert on_sqlite(seed).counts["turn taken"] == 6


def test_limits_and_turns_hold_on_postgres(postgres_url):
    assert simulate(SEEDS[0], postgres_url, kind=FlowSimulation).counts["turn taken"] == 6


@pytest.mark.parametrize(
    ("remove", "guarantee"),
    [
        (internals.remove_second_look_at_limits, "limits"),
        (internals.remove_windows, "rate"),
        (internals.remove_tenants, "fairness"),
        (internals.remove_priorities, "priority"),
    ],
)
def test_it_catches_a_scheduler_without_a_safeguard(on_sqlite, monkeypatch, remove, guarantee):
    remove(monkeypatch)
    for seed in range(30):
        try:
            on_sqlite(seed)
        except BrokenGuaranteeError as error:
            if guarantee in error.guarantees:
                return
    pytest.fail("no seed noticed")
