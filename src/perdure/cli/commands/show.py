"""Showing an instance, and why its work is not being done."""

import time
from collections.abc import Iterator

import click

from perdure.chart.durations import MAX_INSTANT, instant, iso
from perdure.cli import output, text
from perdure.cli.options import MAX_COUNT, checked, given, instance_named, key_option, subcommand, wants_json
from perdure.cli.target import existing_engine
from perdure.core.snapshot import Snapshot
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.plain import waiting_in_words
from perdure.engine.records import Incident, Instance, PendingEffect

Facts = Iterator[tuple[str, list[output.Cell]]]
# In milliseconds: how late work may be before it counts as overdue.
_TOLERANCE = 30_000
_STEPS_SHOWN = 10


def _point(value: str) -> tuple[int | None, int | None]:
    """A version or a time. No version is as large as a time in epoch milliseconds."""
    if not (value.strip().isdecimal() and len(value) < 20):
        return None, instant(value)
    return (int(value), None) if int(value) <= MAX_COUNT else (None, int(value))


@subcommand()
@click.argument("id")
@click.option("--at", metavar="VERSION|TIME", callback=checked(_point), help="Show the snapshot as it was then.")
@key_option
def show_command(id: str, at: tuple[int | None, int | None] | None, key: tuple[str, str] | None) -> None:
    """Show an instance's state and context, the events it accepts now, its timers and effects, and any incident."""
    with existing_engine() as engine:
        id = id if key is None else engine.get(instance_named(id, key)).id
        found = engine.get(id) if at is None else engine.snapshot_at(id, at[0], time=at[1])
        if wants_json():
            output.as_json(found)
            return
        now = time.time_ns() // 1_000_000
        if isinstance(found, Snapshot):
            facts = _past(id, found, now)
        else:
            facts = _facts(found, Backend(engine).entered(id), _overdue(engine, found), now)
    output.table(
        [("" if position else label, "dim"), cell] for label, cells in facts for position, cell in enumerate(cells)
    )


def _past(id: str, snapshot: Snapshot, now: int) -> Facts:
    yield "Instance", [(id, "bold")]
    yield "Status", [output.styled(snapshot.status)]
    yield "State", [(snapshot.state, "bold")]
    yield from _contents(snapshot)
    yield "Timers", [f"{key}  {_moment(timer['due'], now)}" for key, timer in snapshot.ledger.timers.items()]


def _facts(instance: Instance, entered: dict[str, int], delays: list[str], now: int) -> Facts:
    yield "Instance", [(instance.id, "bold")]
    yield "Chart", [instance.chart + (f", version {instance.chart_version}" if instance.chart_version else "")]
    yield "Parent", [instance.parent] if instance.parent else []
    yield "Status", [output.styled(instance.status)]
    yield "Paused", [("events, timers and effects wait for perdure resume", "yellow")] if instance.paused else []
    yield "Overdue", [(line, "yellow") for line in delays]
    yield "State", [(instance.state, "bold")]
    older = [f"{_moment(at, now)} in {path}" for path, at in sorted(entered.items()) if at < instance.entered_at]
    yield "Since", [_moment(instance.entered_at, now), *older]
    yield "Version", [str(instance.version)]
    yield from _contents(instance.snapshot)
    yield "Waiting", [f"stored events: {instance.waiting_events}"] if instance.waiting_events else []
    yield "Timers", [f"{timer.id}  {_moment(timer.due, now)}" for timer in instance.timers]
    unlisted = instance.unfinished_effects - sum(each.status != "ended" for each in instance.effects)
    effects: list[output.Cell] = [_effect(each, now) for each in instance.effects]
    yield "Effects", effects + ([f"and {unlisted} more"] if unlisted > 0 else [])
    if instance.incident:
        yield "Incident", _incident(instance.incident, now)


def _contents(snapshot: Snapshot) -> Facts:
    yield "Tags", [", ".join(sorted(snapshot.tags))] if snapshot.tags else []
    yield "Context", [f"{key}: {text.data(value)}" for key, value in snapshot.context.items()] or ["{}"]
    yield "Output", [text.data(snapshot.output)] if snapshot.output is not None else []
    yield "Error", [(text.failure(snapshot.error), "red")] if snapshot.error else []
    yield "Accepts", [", ".join(snapshot.accepts) or ("no events", "dim")]
    yield "Deferred", [text.event(each) for each in snapshot.ledger.deferred]


def _moment(at: int, now: int) -> str:
    distance = f"in {text.span(at - now)}" if at > now else f"{text.span(now - at)} ago"
    return f"{iso(min(at, MAX_INSTANT))} ({distance})"


def _effect(effect: PendingEffect, now: int) -> str:
    parts = [f"{effect.id}  {effect.kind} {effect.name}: {effect.status}"]
    if effect.waits_for not in (None, "retry") and effect.status != "held":
        parts.append(f"waits for {waiting_in_words(effect)}")
    if effect.attempts:
        parts.append(f"attempts: {effect.attempts}")
    if effect.status == "retrying" and effect.due:
        parts.append(f"next at {_moment(effect.due, now)}")
    if effect.steps:
        earlier = f"{len(effect.steps) - _STEPS_SHOWN:,} and then " if len(effect.steps) > _STEPS_SHOWN else ""
        parts.append(f"steps done: {earlier}{text.data(effect.steps[-_STEPS_SHOWN:])}")
    if effect.progress is not None:
        parts.append(f"progress: {text.data(effect.progress)}")
    if effect.error:
        parts.append(f"last error {text.failure(effect.error)}")
    return ", ".join(parts)


def _incident(incident: Incident, now: int) -> list[output.Cell]:
    return [
        (f"{incident.kind} {incident.name}: {text.failure(incident.error)}", "red"),
        _moment(incident.at, now),
        *((line, "dim") for line in (incident.traceback or "").splitlines()),
        "End it with perdure retry, skip or cancel.",
    ]


def _overdue(engine: Engine, instance: Instance) -> list[str]:
    """Work that the application cannot do is reported as soon as it is due."""
    backend, has_app = Backend(engine), given("app") is not None
    if instance.due_at is None or (delay := backend.now() - instance.due_at) < 0:
        return []
    obstacles = _obstacles(backend, instance) if has_app else []
    if not obstacles and (delay < _TOLERANCE or any(each.waits_for == "limit" for each in instance.effects)):
        return []
    version = f"version {instance.chart_version}" if instance.chart_version else "this version"
    advice = "--app can serve it, so its workers are stopped or behind" if has_app else "add --app for the reason"
    summary = f"by {text.span(delay)}: no worker seems to serve {version} of chart {instance.chart!r}"
    return [summary, *(obstacles or [advice])]


def _obstacles(backend: Backend, instance: Instance) -> list[str]:
    if (found := backend.obstacles(instance)) is None:
        return []
    if instance.chart not in backend.charts:
        return [f"--app has no chart {instance.chart!r}"]
    if found.is_newer:
        return ["it is newer than --app's chart; deploy the newer one"]
    reasons = [f"--app no longer binds {name!r} among its {kind}" for kind, name in found.unbound]
    reasons += [f"--app's functions do not fit it: {message}" for message in found.misfits]
    return [*reasons, "bind the names again, migrate the instance, or give the engine the old machine too"]
