"""Where work stands: the workers, and what a chart's instances have done lately."""

import click

from perdure.chart.durations import iso
from perdure.cli import output
from perdure.cli.options import duration_option, subcommand, wants_json
from perdure.cli.target import existing_engine
from perdure.engine.records import Move, WorkerStatus


@subcommand()
def workers_command() -> None:
    """List the workers that are alive, and those that fell silent within the last day."""
    with existing_engine() as engine:
        found = engine.workers()
    output.listing(found, ["HOST", "PID", "STATUS", "LAST SEEN", "CHARTS"], _worker_row, "No worker is running.")


def _worker_row(it: WorkerStatus) -> list[output.Cell]:
    status = ("alive", "green") if it.is_alive else ("silent", "red")
    return [it.host, str(it.pid), status, iso(it.seen_at), ", ".join(it.charts)]


@subcommand()
@click.argument("chart")
@click.option("--version", metavar="VERSION", help="Only the instances on this version of the chart, or this hash.")
@duration_option("--within", "How far back to look. By default an hour.")
def traffic_command(chart: str, version: str | None, within: int | None) -> None:
    """Count how often each event has led the instances of CHART from one state to another lately."""
    with existing_engine() as engine:
        traffic = engine.traffic(chart, version=version, within="1h" if within is None else within)
    if wants_json():
        output.as_json(traffic)
        return
    output.listing(traffic.moves, ["COUNT", "FROM", "EVENT", "TO"], _move_row, "No instance has changed its state.")
    if traffic.is_capped:
        output.note(f"There was too much to read, so what came before {iso(traffic.since)} is left out.")


def _move_row(it: Move) -> list[output.Cell]:
    return [str(it.count), it.source or "-", it.event, it.target]
