"""Work on all the instances of a database."""

from collections.abc import Iterator
from typing import BinaryIO, TextIO, cast

import click

from perdure.chart.durations import Duration, milliseconds
from perdure.cli import output, reports, text
from perdure.cli.application import application
from perdure.cli.bulk import yes_flag
from perdure.cli.charts import migration_named, migration_option, with_functions
from perdure.cli.inputs import located, name_of
from perdure.cli.options import MAX_COUNT, attributed, duration_option, subcommand, vacuum_option
from perdure.cli.reports import counted
from perdure.cli.target import engine_of, existing_engine, opened
from perdure.engine.arguments import Attribution
from perdure.errors import DataError, UsageError


@subcommand()
@click.argument("chart")
@migration_option
@click.option("--dry-run", is_flag=True, help="Only say which instances fit.")
@attributed
def migrate_command(who: Attribution, chart: str, migration: str | None, dry_run: bool) -> None:
    """Move live instances to CHART: module:name, one of --app's charts, or a file. Exit with 1 if any does not fit.

    Those that do not fit stay as they are. It is safe beside workers, and can be run again.
    """
    with application() as app:
        machine, plan = with_functions(app, chart), migration_named(migration)
        with opened(engine_of(app, [] if dry_run else [machine])) as engine, reports.progress("Migrating") as progress:
            report = engine.migrate(machine, plan, dry_run=dry_run, progress=progress, **who)
    reports.conclude(report, "Fit" if dry_run else "Migrated", "Do not fit")


@subcommand()
@click.argument("id", required=False)
def verify_command(id: str | None) -> None:
    """Replay the journal of the instance ID, or of all, and exit with 1 if a stored state differs."""
    with existing_engine() as engine, reports.progress("Verifying") as progress:
        report = engine.verify(id, progress=progress)
    reports.conclude(report, "Match their journals", "Do not match")


@subcommand()
@click.argument("id", required=False)
@attributed
def rebuild_command(who: Attribution, id: str | None) -> None:
    """Restore the stored state of the instance ID, or of all, from the journal. No effect runs again."""
    with existing_engine() as engine, reports.progress("Rebuilding") as progress:
        report = engine.rebuild(id, progress=progress, **who)
    reports.conclude(report, "Match their journals now", "Not rebuilt")


@subcommand()
@duration_option("--older-than", "How long ago they must have finished. Required.")
@click.option("--chart", metavar="ID", help="Only instances of this chart.")
@yes_flag
@attributed
def purge_command(who: Attribution, older_than: Duration | None, chart: str | None, yes: bool) -> None:
    """Delete finished instances with their journals. Those with unfinished work or a dead letter are kept."""
    if older_than is None:
        raise click.UsageError("give --older-than, such as '30 days'")
    with existing_engine() as engine:
        if not yes:
            which = "every instance" + ("" if chart is None else f" of {chart!r}")
            question = f"Delete for good {which} that finished over {text.span(milliseconds(older_than))} ago?"
            click.confirm(text.safe(question), abort=True, err=True)
        count = engine.purge(older_than, chart=chart, **who)
    output.result({"purged": count}, f"Purged {reports.counted(count)}")


@subcommand()
@click.argument("id", required=False)
@click.option("--chart", metavar="ID", help="Only instances of this chart.")
@duration_option("--older-than", "Keep what is needed to see an instance as it was this long ago.")
@click.option("--keep", type=click.IntRange(1, MAX_COUNT), metavar="N", help="Keep the latest N entries.")
@click.option("--forget-event-ids", is_flag=True, help="Let a repeat of a dropped event be applied again.")
@yes_flag
@attributed
def trim_command(
    who: Attribution,
    id: str | None,
    chart: str | None,
    older_than: Duration | None,
    keep: int | None,
    forget_event_ids: bool,
    yes: bool,
) -> None:
    """Drop the beginning of the journal of the instance ID, or of all. Those versions can then no longer be seen."""
    if older_than is None and keep is None:
        raise click.UsageError("give --older-than, --keep or both")
    with existing_engine() as engine:
        if not yes:
            which = repr(id) if id else "every instance" + ("" if chart is None else f" of {chart!r}")
            click.confirm(text.safe(f"Delete for good the old journal entries of {which}?"), abort=True, err=True)
        count = engine.trim(id, chart=chart, older_than=older_than, keep=keep, forget_event_ids=forget_event_ids, **who)
    output.result({"trimmed": count}, f"Journal entries dropped: {count:,}")


@subcommand()
@vacuum_option
def reencrypt_command(vacuum: bool) -> None:
    """Write all stored data again under the first encryption key. It is safe beside workers, and can be run again."""
    with existing_engine() as engine:
        count = engine.reencrypt(vacuum=vacuum)
    output.result({"reencrypted": count}, f"Rows rewritten: {count:,}")


@subcommand(has_json=False)
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
def export_command(file: str) -> None:
    """Write the whole database, as of one moment, to FILE as JSON Lines; - is standard output."""
    with existing_engine() as engine:
        if file == "-":
            engine.export_to(cast(TextIO, click.open_file("-", "w", encoding="utf-8")))
            return
        try:
            engine.export_to(file)
        except UsageError as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise click.UsageError(f"{error}, or -") from None
    output.line("Exported to ", (file, "bold"))


@subcommand()
@click.argument("file", type=click.File("rb"))
def import_command(file: BinaryIO) -> None:
    """Add all of an export or, if an id is taken or FILE is damaged, none of it; - is standard input."""
    with application() as app, engine_of(app) as engine, located(name_of(file)):
        count = engine.import_from(_lines(file))
    output.result({"imported": count}, f"Imported {counted(count)}")


def _lines(file: BinaryIO) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        try:
            yield line.decode()
        except UnicodeDecodeError:
            raise DataError(f"line {number} is not UTF-8, so nothing was imported") from None
