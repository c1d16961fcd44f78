"""Schedules and delayed events."""

from typing import Any

import click

from perdure.chart.durations import iso
from perdure.cli import output, text
from perdure.cli.application import application
from perdure.cli.charts import machine_named
from perdure.cli.inputs import parse_event
from perdure.cli.options import attributed, checked, choice_option, json_option, limit_option, subcommand
from perdure.cli.target import engine_of, existing_engine
from perdure.engine.arguments import Attribution
from perdure.engine.records import Missed, Overlap, Schedule


@subcommand()
@click.argument("name")
@click.argument("cron")
@click.option("--timezone", metavar="ZONE", default="UTC", show_default=True, help="Such as Europe/Paris.")
@click.option("--start", metavar="CHART", help="Start module:name, one of --app's charts, or a chart file.")
@json_option("--input", "The input for --start.")
@click.option("--to", metavar="ID", help="Send --event to this instance.")
@click.option("--event", metavar="EVENT", callback=checked(parse_event), help="A type or a JSON object.")
@choice_option("--missed", Missed, "What becomes of firings that fell due while no worker ran.", default="once")
@choice_option(
    "--overlap", Overlap, "Whether --start starts an instance while its last one is still active.", default="allow"
)
@attributed
def schedule_command(who: Attribution, name: str, cron: str, timezone: str, start: str | None, **options: Any) -> None:
    """Start an instance or send an event whenever CRON, such as '0 9 * * mon', is due. It replaces one of that NAME."""
    wanted = {"to", "event"} if start is None else set()
    if {key for key in ("to", "event") if options[key] is not None} != wanted:
        raise click.UsageError("give either --start, or --to and --event")
    options |= who
    if start is None:
        with existing_engine() as engine:
            schedule = engine.schedule(name, cron, timezone, **options)
    else:
        with application() as app, engine_of(app, [machine := machine_named(app, start)]) as engine:
            schedule = engine.schedule(name, cron, timezone, start=machine.id, **options)
    output.scheduled(schedule)


@subcommand()
@click.option("--after", metavar="NAME", help="Go on from where an earlier page ended.")
@limit_option(100)
def schedules_command(after: str | None, limit: int) -> None:
    """List schedules and delayed events, by name."""
    with existing_engine() as engine:
        found = engine.schedules(after=after, limit=limit + 1)
    header = ["NAME", "NEXT", "WHEN", "WHAT"]
    output.page(found, limit, "schedules", header, _row, lambda schedule: schedule.name)


def _row(it: Schedule) -> list[output.Cell]:
    return [it.name, iso(it.due), f"{it.cron} {it.timezone}" if it.cron else "once", text.schedule_action(it)]


@subcommand()
@click.argument("name")
@attributed
def unschedule_command(who: Attribution, name: str) -> None:
    """End a schedule, or withdraw a delayed event."""
    with existing_engine() as engine:
        if not engine.unschedule(name, **who):
            raise click.ClickException(f"there is no schedule {name!r}; if it was a delayed event, it may have fired")
    output.result({"name": name}, "Unscheduled ", (name, "bold"))
