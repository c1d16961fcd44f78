"""An operator's changes to a live instance."""

from typing import Any

import click

from perdure.cli import bulk, output, reports, text
from perdure.cli.options import MAX_COUNT, attributed, by_option, json_option, login_name, subcommand, vacuum_option
from perdure.cli.target import existing_engine
from perdure.engine.arguments import Attribution


@subcommand()
@click.argument("id", required=False)
@click.option("--chart", metavar="ID", help="Only instances of this chart.")
@bulk.filter_options
@bulk.yes_flag
@attributed
def cancel_command(who: Attribution, id: str | None, yes: bool, **options: Any) -> None:
    """Stop the instance ID, or all active ones that the filters find, and their children.

    Effects that an incident holds are discarded; others still run.
    """
    filters = bulk.chosen(options)
    if (id is None) != bool(filters):
        raise click.UsageError("give either an instance's ID or filters, such as --chart")
    with existing_engine() as engine:
        if id is not None:
            before, instance = engine.get(id), engine.cancel(id, **who)
            is_cancelled = before.status == "active" and instance.status == "stopped"
            output.changed("Cancelled" if is_cancelled else "Already ended", instance)
            return
        if not yes:
            bulk.confirm(engine, "Cancel", {**filters, "status": "active"})
        reports.conclude(engine.cancel_many(**filters, **who), "Cancelled", "Not cancelled")


@subcommand()
@click.argument("id")
@attributed
def pause_command(who: Attribution, id: str) -> None:
    """Hold an instance's events, timers and effects. What is running goes on, and so do its children."""
    with existing_engine() as engine:
        instance = engine.pause(id, **who)
    output.changed("Paused" if instance.paused else "Already ended", instance)


@subcommand()
@click.argument("id")
@attributed
def resume_command(who: Attribution, id: str) -> None:
    """Let a paused instance go on. Timers that fell due meanwhile fire now."""
    with existing_engine() as engine:
        output.changed("Resumed" if engine.get(id).paused else "Was not paused:", engine.resume(id, **who))


@subcommand()
@click.argument("id")
@json_option("--set", 'The fields to set: {"cents": 500}.')
@click.option("--drop", metavar="FIELD", multiple=True, help="A field to remove.")
@click.option("--reason", required=True, help="Why, for the journal.")
@click.option("--expected-version", type=click.IntRange(1, MAX_COUNT), metavar="N", help="Refuse at any other version.")
@by_option
def edit_command(
    id: str, by: str | None, set: Any, drop: tuple[str, ...], reason: str, expected_version: int | None
) -> None:
    """Change an instance's context. The journal keeps the reason, and the values before and after."""
    if not (set or drop) or not isinstance(set, dict | None):
        raise click.UsageError("give --set with a JSON object of fields, or --drop")
    with existing_engine() as engine:
        instance = engine.edit(
            id, set or {}, reason=reason, drop=drop, expected_version=expected_version, by=by or login_name()
        )
    output.changed("Edited", instance)


@subcommand()
@click.argument("id")
@click.option("--to", type=click.IntRange(1, MAX_COUNT), metavar="VERSION", required=True, help="As in its history.")
@click.option("--restart-actors", is_flag=True, help="Allow actors that ran then to run again, under new keys.")
@attributed
def rollback_command(who: Attribution, id: str, to: int, restart_actors: bool) -> None:
    """Make an earlier snapshot the next version. Nothing is undone, and its timers keep their deadlines."""
    with existing_engine() as engine:
        output.changed("Rolled back", engine.rollback(id, to, restart_actors=restart_actors, **who))


@subcommand()
@click.argument("source")
@click.option("--at", type=click.IntRange(1, MAX_COUNT), metavar="VERSION", help="By default the latest.")
@click.option("--id", metavar="ID", help="That of the new instance. By default a random one.")
@json_option("--set", 'Fields of the context to set in the copy: {"ref": "R-2"}.')
@click.option("--restart-actors", is_flag=True, help="Allow actors that ran then to run again, under new keys.")
@attributed
def fork_command(who: Attribution, source: str, at: int | None, id: str | None, set: Any, restart_actors: bool) -> None:
    """Start a new instance from a version of SOURCE. No past effect runs again, and its timers keep their deadlines."""
    with existing_engine() as engine:
        instance = engine.fork(source, at=at, id=id, fields=set, restart_actors=restart_actors, **who)
    output.changed("Forked" if instance.created else "Already there:", instance)


@subcommand()
@click.argument("id")
@vacuum_option
@bulk.yes_flag
@attributed
def erase_command(who: Attribution, id: str, vacuum: bool, yes: bool) -> None:
    """Delete an instance and its children, even while they run, with their journals, schedules and dead letters."""
    with existing_engine() as engine:
        if not yes:
            click.confirm(text.safe(f"Delete {id!r} and its children for good?"), abort=True, err=True)
        count = engine.erase(id, vacuum=vacuum, **who)
    output.result({"erased": count}, f"Erased {reports.counted(count)}")
