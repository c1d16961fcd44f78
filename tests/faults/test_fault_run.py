import warnings
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest

from tests.faults import check_accounts, check_ending, check_orders, growth, planted, release, run
from tests.faults.logs import Log
from tests.faults.operations import JOBS
from tests.faults.plan import Sizes

SHORT = Sizes(
    events=2100,
    round_size=300,
    workers=3,
    senders=2,
    kills=12,
    upgrade_kills=2,
    restarts=2,
    failovers=1,
    freezes=2,
    silences=1,
)
SIZES = {"postgres": SHORT, "sqlite": replace(SHORT, events=1800, workers=2, kills=6, upgrade_kills=1, freezes=1)}

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("faults")]


@pytest.fixture(scope="module")
def result_on(tmp_path_factory):
    if not (upgrades := release.is_in_history()):
        warnings.warn("this copy lacks the released commit, so the fault run leaves out the upgrade", stacklevel=1)
    return cache(lambda store: run.run(store, SIZES[store], tmp_path_factory.mktemp("faults"), upgrades))


@pytest.fixture
def result(result_on):
    result = result_on("sqlite")
    assert result.violations == []
    return result


@pytest.mark.parametrize("store", SIZES)
def test_the_guarantees_hold_through_every_kind_of_fault(result_on, store):
    result = result_on(store)
    assert result.violations == [], result.summary()
    counts, sizes, ending = result.counts, result.sizes, result.ending
    assert counts["events"] == sizes.events
    assert {kind: counts[kind] for kind in run.FAULTS} == {kind: getattr(sizes, kind) for kind in run.FAULTS}
    assert all(counts[f"{role} kills"] for role in ("worker", "sender", "operator"))
    assert max(life.number for life in ending.findings.lives) > sizes.freezes, "too few ids were reused"
    assert ending.touches, "no sender reached a reused id"
    assert f"{max(ending.stalls.values()):.1f} s at the longest" in result.summary()
    assert counts["repeats"], "no fault came in the middle of an effect"
    assert all(counts[outcome] for outcome in ("applied", "waiting", "duplicate"))
    assert counts["trimmed"], "retention did not run beside the work"
    assert ending.findings.sample.accounts[planted.BUSY].replays, "no journal reached a checkpoint"
    assert ending.findings.turns.keys() == {"urgent", "small"}
    if counts["upgraded"]:
        assert counts["upgrade kills"] == sizes.upgrade_kills
        assert counts["released calls"] and counts["released effects"], "no released process worked after the upgrade"
        assert counts["released errors"], "no released process met encrypted data"


@pytest.mark.parametrize("plant", planted.IN_ROUND)
def test_the_checker_notices_what_is_planted_in_a_real_round(result, plant):
    evidence = deepcopy(result.ending.findings.sample)
    plant(evidence)
    found = check_accounts.violations(evidence) + check_orders.violations(evidence)
    assert any(planted.IN_ROUND[plant] in each for each in found), found


def ending_of(result):
    return deepcopy(replace(result.ending, findings=replace(result.ending.findings, sample=None)))


@pytest.mark.parametrize("plant", planted.IN_ENDING)
def test_the_checker_notices_what_is_planted_in_a_real_ending(result, plant):
    plant(ending := ending_of(result))
    found = check_ending.violations(ending)
    assert any(planted.IN_ENDING[plant] in each for each in found), found


def test_jobs_that_start_in_the_order_they_came_are_behind_the_flood(result):
    evidence = result.ending.findings.sample
    sightings = [(evidence.script.id(kind), "served", "0") for kind in JOBS]
    assert check_orders.turns(replace(evidence, sightings=sightings)) == {"urgent": "behind", "small": "behind"}


def test_an_outage_of_the_database_is_no_stall(result):
    ending = ending_of(result)
    ending.outages.append(planted.pause_the_run(ending))
    assert ending.stalls == pytest.approx(result.ending.stalls, abs=0.001)


def test_a_size_that_fills_up_and_then_wavers_levels_off():
    samples = [(events, min(events, 400_000) + events % 30_000) for events in range(250_000, 10**6, 2500)]
    assert growth.verdict("database", samples) == growth.LEVEL
    assert growth.verdict("database", samples[:50]) == growth.TOO_SHORT


def test_a_line_that_a_kill_cut_short_is_no_part_of_a_log(tmp_path):
    log = Log(tmp_path / "log")
    log.note("first", 1)
    with log.path.open("a") as file:
        file.write("\n7 cut sh")
    assert log.last() == ["first", "1"]
    log.note("second", 2)
    assert log.read() == [["first", "1"], ["second", "2"]]


@pytest.mark.parametrize(("found", "status"), [([], 0), (["lost: event 7"], 1)])
def test_the_exit_status_says_whether_anything_was_violated(result, found, status, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(run.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(run, "run", lambda *arguments: replace(result, violations=found))
    assert run.main(["--no-upgrade"]) == status
    assert ("lost: event 7" in capsys.readouterr().out, any(tmp_path.iterdir())) == (bool(found), bool(found))
