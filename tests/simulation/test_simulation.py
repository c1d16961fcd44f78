"""The guarantees, under faults that a seed decides.

PERDURE_SIMULATION_SEEDS=17 replays one seed, and PERDURE_SIMULATION_SEEDS=0-499 runs many.
"""

import os
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest

from tests.simulation import internals
from tests.simulation.simulation import BrokenGuaranteeError, simulate

FIRST, _, LAST = (os.environ.get("PERDURE_SIMULATION_SEEDS") or "0-11").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)

HARDSHIPS = {
    *("outage", "race", "overtaken", "crash before", "crash after", "lost reply", "stall", "jump"),
    *("overlap", "killed", "cancelled", "failed", "late", "deferred", "duplicate receipt", "waiting receipt"),
    *("action incident", "actor incident", "gap incident", "perdure.retry", "perdure.skip", "perdure.cancel"),
    *("stop", "transition incident", "dead letter", "LeaseLostError", "TimeoutError"),
    *("purged", "id reused", "imported", "earlier point imported", "write met a reused id", "write met an import"),
    *("freeze at write", "freeze at import", "freeze at start", "freeze at message", "attempt outlived its instance"),
    "write without a read",
}

# On one worker, the tests share the runs of `intact`.
pytestmark = pytest.mark.xdist_group("simulation")


@pytest.fixture(scope="module")
def on_sqlite(tmp_path_factory):
    return lambda seed, focus=None: simulate(seed, f"sqlite:///{tmp_path_factory.mktemp('seed')}/perdure.db", focus)


@pytest.fixture(scope="module")
def intact(on_sqlite):
    """The run of a seed on the engine as it is, which the tests share."""

    @cache
    def run(seed, focus):
        record = on_sqlite(seed, focus)
        return SimpleNamespace(counts=record.counts, trace=record.trace)

    return lambda seed, focus=None: run(seed, focus)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_guarantees_hold(intact, seed):
    assert intact(seed).counts["succeeded"] > 0


@pytest.mark.parametrize("seed", SEEDS[:2] if "PERDURE_SIMULATION_SEEDS" not in os.environ else SEEDS)
def test_the_guarantees_hold_on_postgres(postgres_url, seed):
    assert simulate(seed, postgres_url).counts["succeeded"] > 0


def test_a_seed_gives_the_same_trace_twice(intact, on_sqlite):
    assert intact(1).trace == on_sqlite(1).trace != intact(2).trace


def test_the_seeds_meet_every_hardship(intact):
    met = Counter()
    for seed in range(50):
        met += intact(seed).counts
        if met.keys() >= HARDSHIPS:
            break
    assert HARDSHIPS - met.keys() == set()


@pytest.mark.parametrize(
    ("remove", "guarantee", "focus"),
    [
        (internals.remove_version_check, "once", None),
        (internals.remove_duplicate_check, "once", None),
        (internals.remove_lease_token, "lease", None),
        # Ordinary seeds catch these too, but it can take dozens of them.
        (internals.remove_first_revision_of_starts, "life", "freeze at write"),
        (internals.remove_first_revision_of_imports, "life", "freeze at write"),
        (internals.remove_precondition_of_requests, "life", "freeze at message"),
        (internals.remove_precondition_of_new_rows, "life", "freeze at start"),
    ],
)
def test_it_catches_an_engine_without_a_safeguard(intact, on_sqlite, monkeypatch, remove, guarantee, focus):
    remove(monkeypatch)
    for seed in range(50):
        try:
            on_sqlite(seed, focus)
        except BrokenGuaranteeError as error:
            if guarantee in error.guarantees:
                monkeypatch.undo()
                intact(seed, focus)  # so it was the missing safeguard that broke it
                return
    pytest.fail("no seed noticed")
