"""Starting instances, listing them, reading their journals, and the limits that they wait under."""

import json
import time
from functools import partial
from typing import Any, get_args

import click

from perdure.chart.durations import iso
from perdure.cli import bulk, output, text
from perdure.cli.application import application
from perdure.cli.charts import machine_named
from perdure.cli.log import log_to_stderr
from perdure.cli.options import (
    MAX_COUNT,
    choice_option,
    duration_option,
    json_option,
    limit_option,
    subcommand,
    wants_json,
)
from perdure.cli.target import engine_of, existing_engine
from perdure.core.snapshot import Status
from perdure.engine.plain import plain
from perdure.engine.records import AuditEntry, Instance, JournalEntry, LimitStatus, StreamItem, StreamKind


@subcommand()
@click.argument("chart")
@click.option("--id", metavar="ID", help="The instance's id. By default a new UUID.")
@json_option("--input", "The chart's input.")
def start_command(chart: str, id: str | None, input: Any) -> None:
    """Start an instance. If the id is taken, that instance is reported and nothing changes.

    CHART is module:name, the id of one of --app's charts, or a chart file that needs no Python functions.
    """
    with application() as app:
        log_to_stderr()
        machine = machine_named(app, chart)
        with engine_of(app, [machine]) as engine:
            instance = engine.start(machine, id, input)
    output.changed("Started" if instance.created else "Already started", instance)


@subcommand()
@click.option("--chart", metavar="ID", help="Only instances of this chart.")
@choice_option("--status", Status, "Only those with this status.")
@bulk.filter_options
@click.option("--order-by", metavar="FIELD", help="An indexed field or age, with - before it for the greatest first.")
@click.option("--count", "only_counts", is_flag=True, help="Only say how many there are.")
@click.option("--after", metavar="CURSOR", help="Go on from where an earlier page ended.")
@limit_option(100)
def list_command(order_by: str | None, only_counts: bool, after: str | None, limit: int, **filters: Any) -> None:
    """List instances, by default from the one that entered its state last."""
    with existing_engine() as engine:
        if only_counts:
            count = engine.count(**filters)
            output.result({"count": count}, str(count))
            return
        found = engine.list(order_by=order_by, after=after, limit=limit + 1, **filters)
    header = ["ID", "CHART", "STATUS", "AGE", "STATE"]
    row = partial(_instance_row, now=time.time_ns() // 1_000_000)
    output.page(found, limit, "instances", header, row, lambda instance: instance.cursor)


def _instance_row(it: Instance, now: int) -> list[output.Cell]:
    return [it.id, it.chart, output.status_of(it), text.span(now - it.entered_at), it.state]


@subcommand()
@click.argument("id")
@click.option("--after", type=click.IntRange(0, MAX_COUNT), metavar="VERSION", default=0, help="Start after this.")
@limit_option(None)
def history_command(id: str, after: int, limit: int | None) -> None:
    """Show an instance's journal: each event, what became of it, and the state it led to."""
    with existing_engine() as engine:
        entries = engine.history(id, after=after, limit=limit)
    if wants_json():
        output.as_json(entries)
        return
    output.table(map(_entry_row, entries), ["VERSION", "TIME", "OUTCOME", "STATE", "EVENT"])


def _entry_row(it: JournalEntry) -> list[output.Cell]:
    event = text.event(it.event) + (f"  ({it.by or 'someone'}: {it.reason})" if it.reason else "")
    return [str(it.version), iso(it.at), output.styled(it.outcome), it.state, event]


@subcommand()
@click.argument("id", required=False)
@click.option("--after", metavar="ENTRY", help="Go on from where an earlier page ended.")
@limit_option(100)
def audit_command(id: str | None, after: str | None, limit: int) -> None:
    """List what operators have done, newest first: all of it, or what was done to the instance ID."""
    with existing_engine() as engine:
        found = engine.audit(id, after=after, limit=limit + 1)
    output.page(found, limit, "actions", ["TIME", "ACTION", "INSTANCE", "BY", "REASON"], _audit_row, lambda it: it.id)


def _audit_row(it: AuditEntry) -> list[output.Cell]:
    return [iso(it.at), it.action, it.instance_id or "-", it.by or "-", it.reason or "-"]


@subcommand()
def limits_command() -> None:
    """Show the workers' limits, with how many attempts run under each and how many instances wait."""
    with existing_engine() as engine:
        found = engine.limits()
    output.listing(
        found, ["FUNCTION", "LIMITS", "RUNNING", "WAITING"], _limit_row, "No worker has started with a limit"
    )


def _limit_row(it: LimitStatus) -> list[output.Cell]:
    return [it.function, "; ".join(map(str, it.limits)), str(it.running), f"{it.waiting}{'+' if it.is_capped else ''}"]


@subcommand()
@click.argument("id")
@click.option("--after", metavar="CURSOR", help="Only what follows this version or cursor.")
@click.option("--kind", "kinds", type=click.Choice(get_args(StreamKind)), multiple=True, help="Only these.")
@duration_option("--timeout", "End once nothing has come for this long. With 0, print only what is stored.")
def stream_command(id: str, after: str | None, kinds: tuple[StreamKind, ...], timeout: int | None) -> None:
    """Print an instance's changes, emitted events and progress until it has finished. With --json, one to a line."""
    with existing_engine() as engine:
        for item in engine.stream(id, after, kinds=kinds or None, timeout=timeout and timeout / 1000):
            if wants_json():
                click.echo(json.dumps(plain(item)))
            else:
                output.line((f"{item.cursor}  ", "dim"), f"{item.kind}  {_in_words(item)}")


def _in_words(item: StreamItem) -> str:
    if item.kind == "progress":
        return f"{item.function}, attempt {item.attempt}: {text.data(item.data)}"
    return text.event(item.data) if item.kind == "emit" else f"{text.event(item.data.event)} -> {item.data.state}"
