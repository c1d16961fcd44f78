"""The benchmarks' own workloads, which check their results, at tiny sizes. Nothing here depends on speed."""

import pytest

import perdure
from benchmarks import charts, durable, finding, flow, harness, imports, inspector, memory, proof, scale
from benchmarks.__main__ import main
from benchmarks.groups import GROUPS
from benchmarks.harness import Bench, BenchmarkError, Job
from benchmarks.peers import floors
from benchmarks.report import Row
from benchmarks.workers import sender
from perdure.core import configuration


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/bench.db"


@pytest.mark.parametrize("chart", memory.CHARTS)
def test_charts_tick_in_memory(chart):
    assert memory.tick(chart, seconds=0)["rate"] > 0


def test_random_charts_replay():
    assert len(memory.random_traces()) > 5
    assert memory.replay(seconds=0)["rate"] > 0


def test_a_long_chart_loads():
    assert memory.load(states=50)["each"] > 0


@pytest.mark.parametrize(
    "options", [{"has_features": True}, {"batch": 4, "processes": 2}], ids=["send", "send_many to workers"]
)
def test_orders_finish(url, options):
    assert durable.orders(url, instances=3, **options)["rate"] > 0


def test_concurrent_callers_finish(url):
    assert durable.callers(url, instances=6, concurrency=3)["rate"] > 0


def test_latency_has_a_sample_for_each_event(postgres_url):
    samples = durable.latency(postgres_url, instances=1)["samples"]
    assert len(samples) == 5
    assert min(samples) > 0


@pytest.mark.parametrize("batch", [1, 2])
def test_floors_write_their_rows(url, batch):
    assert floors.floor(url, instances=3, batch=batch, finishes=batch == 2)["rate"] > 0


def test_a_proof_is_measured():
    assert proof.explore(size=1)["each"] > 0


def test_a_crowd_is_measured(sqlite_url):
    scale.populate(sqlite_url, instances=20)
    figures = scale.crowd(sqlite_url, instances=20, events=5, idle_seconds=0.01)
    assert set(figures) == {"event", "waiting", "flagged", "idle", "megabytes"}


def test_late_events_are_measured(url):
    scale.age(url, events=200)
    assert set(scale.late_events(url)) == {"young", "old"}


@pytest.mark.parametrize("kind", ["timers", "queued events"])
def test_a_backlog_drains(sqlite_url, kind):
    assert scale.drain(sqlite_url, kind, events=10)["rate"] > 0


def test_flow_control_is_measured(sqlite_url, tmp_path):
    flow.populate(sqlite_url, tenants=3, jobs=30)
    assert set(flow.choice(sqlite_url, tenants=3, jobs=5)) == {"choice", "job"}
    flow.populate(sqlite_url, tenants=3, jobs=5, prefix="held")
    assert set(flow.held(sqlite_url, seconds=0.01, rate="5/s")) == {"core"}
    assert flow.payouts(f"sqlite:///{tmp_path}/payouts.db", count=6, rate=50)["busiest"] <= 50


def test_finding_is_measured(sqlite_url):
    finding.populate(sqlite_url, instances=200)
    assert set(finding.find(sqlite_url, instances=200, samples=3)) == {"inbox", "any_inbox", "send"}


def test_the_inspector_is_measured(sqlite_url, monkeypatch):
    monkeypatch.setattr(inspector, "TROUBLES", 60)
    finding.populate(sqlite_url, instances=200)
    inspector.add_troubles(sqlite_url)
    found = inspector.pages(sqlite_url, instances=200, samples=1)
    assert found["a search for part of an id"] > 0 and not any(found["partial"].values())


def test_a_workload_that_skips_work_fails(monkeypatch):
    monkeypatch.setitem(memory.CHARTS, "flat", (charts.ring("ab", guard={"@expr": "context.n < 5"}), 1))
    with pytest.raises(AssertionError, match="work done: found 5"):
        memory.tick("flat", seconds=0)


def test_effects_that_are_not_recorded_fail_a_workload(sqlite_url):
    with sender(sqlite_url) as engine:
        engine.send_many(perdure.Message("o-1", event, start="order") for event in durable.EVENTS)
    with pytest.raises(AssertionError, match="status, events and effects"):
        durable.check_finished(sqlite_url, "order", instances=1, events=5)


@pytest.mark.parametrize(("novelty", "events"), [("configurations", 1200), ("names", 15_000)])
def test_caches_stay_bounded(novelty, events, monkeypatch):
    # The benchmark has ten times these events, for the whole cache.
    monkeypatch.setattr(configuration, "MAX_CACHED", configuration.MAX_CACHED // 10)
    held = memory.caches(novelty, events)
    assert held["peak"] < 1.5 * held["early"]  # without a bound it would be three times


@pytest.mark.parametrize("command", ["--help", "show"])
def test_short_commands_import_no_web_broker_or_host_library(sqlite_url, command):
    assert imports.heavy(sqlite_url, command) == {"count": 0}


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        (Row("w", 500, "ms", "peer", 100, least=5), ("peer: 100 ms", "5.00×", "≥ 5×", "yes")),
        (Row("w", 499, "ms", "peer", 100, least=5), ("peer: 100 ms", "4.99×", "≥ 5×", "no")),
        (Row("w", 2, "ms", "peer", 1, most=1.5), ("peer: 1 ms", "2.00×", "≤ 1.5×", "no")),
        (Row("w", 0.5, "%", most=1), ("", "", "≤ 1 %", "yes")),
        (Row("w", 2, "ms", "peer", "missing", least=5), ("peer: (missing)", "", "≥ 5×", "unknown")),
    ],
)
def test_a_row_says_whether_its_target_is_met(row, cells):
    assert row.cells()[2:] == cells


def test_a_missing_peer_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(harness, "HERE", tmp_path)
    results = Bench([], 1, True, True).compare(a=Job("", {}, peer="no_such_peer"), b=Job("", {}, peer="xstate5"))
    assert "pip install -r benchmarks/requirements.txt" in results["a"]["rate"]
    assert "npm install" in results["b"]["rate"]


def test_a_failed_measurement_is_an_error():
    with pytest.raises(BenchmarkError, match="memory.tick failed"):
        Bench([], 1, True, False).run(Job("memory.tick", {"chart": "unknown", "seconds": 0}))


def test_the_command_prints_a_table(capsys):
    assert main(["single", "--quick", "--no-peers", "--store", "sqlite", "--markdown"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("| Workload |")
    assert printed.count("| SQLite, one sender") == 4
    assert "Python 3." in printed


def test_an_unknown_group_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["memroy"])
    assert ", ".join(GROUPS) in capsys.readouterr().err
