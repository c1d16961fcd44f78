from collections.abc import Iterator

import click

from perdure.analysis import Finding, check
from perdure.analysis.findings import as_error
from perdure.cli import output, reports
from perdure.cli.application import Application, application
from perdure.cli.charts import is_python, machines_named, migration_named, migration_option, outermost, with_functions
from perdure.cli.options import given, subcommand, wants_json
from perdure.cli.target import foreign_engine, opened
from perdure.cli.text import safe
from perdure.core.machine import Machine
from perdure.engine.backend import OldSchemaError
from perdure.engine.plain import plain
from perdure.engine.records import Report
from perdure.errors import ChartError, StoreError


@subcommand()
@click.argument("charts", metavar="CHART...", nargs=-1)
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
@click.option("--against", metavar="DATABASE_URL", help="Also say which live instances there fit CHART.")
@migration_option
@click.option("--replay", is_flag=True, help="Also say where their journals would have gone another way.")
def check_command(
    charts: tuple[str, ...], strict: bool, against: str | None, migration: str | None, replay: bool
) -> None:
    """Find the faults of each CHART, and print nothing if it has none. Exit with 1 on errors.

    CHART is a file, module:name, or the id of one of --app's charts; by default all of those are checked. With --app
    every name needs a function, and a file gets the functions of the application's chart with the same id. With
    --against it exits with 1 too if an instance does not fit; nothing is written there.
    """
    if not charts and given("app") is None:
        raise click.UsageError("name a chart file or module:name, or an application with --app")
    if against is None and (migration is not None or replay):
        raise click.UsageError("--migration and --replay need --against")
    if against is not None and len(charts) != 1:
        raise click.UsageError("--against checks one chart at a time")
    if against is None:
        findings, report = list(dict.fromkeys(_findings(charts))), None
    else:
        findings, report = _deploy_check(charts[0], against, migration, replay)
    if wants_json():
        output.as_json(findings if report is None else {"findings": plain(findings), **plain(report)})
    else:
        for each in findings:
            severity = click.style(each.severity, fg="red" if each.severity == "error" else "yellow")
            click.echo(f"{severity}: {safe(str(each))} [{each.rule}]")
        if report is not None:
            reports.describe(report, "Fit", "Do not fit")
    is_unfit = report is not None and (report.problems or (strict and report.divergences))
    if is_unfit or any(strict or each.severity == "error" for each in findings):
        raise SystemExit(1)


def _deploy_check(chart: str, url: str, migration: str | None, replay: bool) -> tuple[list[Finding], Report]:
    with application() as app:
        machine, plan = with_functions(app, chart), migration_named(migration)
        try:
            with opened(foreign_engine(app, url)) as engine, reports.progress("Checking") as progress:
                report = engine.migrate(machine, plan, dry_run=True, replay=replay, progress=progress)
        except StoreError as error:
            if isinstance(error.__cause__, OldSchemaError):
                raise StoreError(_advice_for_schema(error.__cause__.version)) from None
            raise
        return _of_chart(app, machine), report


def _advice_for_schema(version: int) -> str:
    if version == 0:
        return "the database has none of perdure's tables (schema version 0); check --against and --schema"
    return (
        f"the database is of an earlier release (schema version {version}), and this check upgrades nothing; copy it "
        "with its own tools, upgrade the copy with 'perdure --db COPY_URL list', and give --against COPY_URL"
    )


def _findings(charts: tuple[str, ...]) -> Iterator[Finding]:
    try:
        with application() as app:
            # A child is checked with its parent. Alone, it would seem to send to nobody.
            for chart in charts or outermost(app.machines):
                yield from _of_chart(app, chart)
    except ChartError as error:
        yield from (as_error(problem, "invalid") for problem in error.problems)


def _of_chart(app: Application, chart: str | Machine) -> list[Finding]:
    try:
        if isinstance(chart, str) and is_python(chart):
            return [found for each in machines_named(app, chart) for found in check(each, require_functions=True)]
        machine = chart if isinstance(chart, Machine) else with_functions(app, chart)
        return check(machine, require_functions=bool(app.machines))
    except ChartError as error:
        return [as_error(problem, "invalid") for problem in error.problems]
