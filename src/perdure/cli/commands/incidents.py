"""Incidents and dead letters."""

from typing import Any

import click

from perdure.chart.durations import iso
from perdure.cli import bulk, output, reports, text
from perdure.cli.inputs import located, message_of
from perdure.cli.options import attributed, choice_option, given, json_option, limit_option, subcommand
from perdure.cli.target import existing_engine
from perdure.core.loading import load
from perdure.core.snapshot import Status
from perdure.engine.arguments import Attribution
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.records import DeadLetter
from perdure.service.config import read_config

_LONGEST_BODY = 200


@subcommand()
@click.argument("id", required=False)
@click.option("--dead-letter", metavar="ID", help="Queue this dead letter's event again.")
@json_option("--message", 'Queue this in its place: {"instance_id": ..., "event": ...}.')
@click.option(
    "--chart",
    "files",
    metavar="ID|FILE",
    multiple=True,
    help="Only instances of this chart; or the file of one that the dead letter starts.",
)
@choice_option("--status", Status, "Only those with this status.")
@bulk.filter_options
@bulk.yes_flag
@attributed
def retry_command(
    who: Attribution,
    id: str | None,
    dead_letter: str | None,
    message: Any,
    files: tuple[str, ...],
    yes: bool,
    **options: Any,
) -> None:
    """End the incident of the instance ID, or of all that the filters find, by trying again under the same key."""
    filters = bulk.chosen({**options, "chart": files[0] if files and dead_letter is None else None})
    if (id is not None) + (dead_letter is not None) + bool(filters) != 1:
        raise click.UsageError("give either an instance's ID, or --dead-letter, or filters such as --incident")
    if filters and len(files) > 1:
        raise click.UsageError("give one --chart at a time")
    if dead_letter is None:
        if message is not None:
            raise click.UsageError("--message is for a dead letter, not for an incident")
        with existing_engine() as engine:
            if id is not None:
                output.changed("Retrying", engine.retry(id, **who))
                return
            if not yes:
                bulk.confirm(engine, "Retry", {**filters, "incident": True})
            reports.conclude(engine.retry_many(**filters, **who), "Retrying", "Not retried")
        return
    charts = read_config(given("config"), {"charts": files or None}, only=["charts"]).charts
    with existing_engine([load(file) for file in charts]) as engine:
        owner = _owner(engine, dead_letter)
        is_addressed = isinstance(message, dict) and "instance_id" in message and "type" not in message
        with located("--message"):
            corrected = None if message is None else message_of(message, None if is_addressed else owner)
        engine.retry_dead_letter(dead_letter, corrected, **who)
        _report(engine, "Queued", dead_letter, owner)


@subcommand()
@click.argument("id", required=False)
@json_option("--output", "The output that a failed actor is taken to have given.", "actor_output")
@click.option("--dead-letter", metavar="ID", help="Discard this dead letter.")
@attributed
def skip_command(who: Attribution, id: str | None, dead_letter: str | None, actor_output: Any) -> None:
    """End the incident of the instance ID by going on without what failed. An actor counts as done."""
    if (id is None) == (dead_letter is None):
        raise click.UsageError("give either an instance's ID or --dead-letter")
    if dead_letter is not None and actor_output is not None:
        raise click.UsageError("--output is for a failed actor, not for a dead letter")
    with existing_engine() as engine:
        if dead_letter is None:
            output.changed("Skipped what failed in", engine.skip(id or "", actor_output, **who))
        else:
            owner = _owner(engine, dead_letter)
            engine.skip_dead_letter(dead_letter, **who)
            _report(engine, "Discarded", dead_letter, owner)


def _content(letter: DeadLetter) -> str:
    if letter.event is not None and "type" in letter.event:
        return text.event(letter.event)
    body = letter.body or ""
    return body if len(body) <= _LONGEST_BODY else f"{body[:_LONGEST_BODY]}…"


@subcommand()
@click.argument("id", required=False)
@click.option("--after", metavar="DEAD_LETTER", help="Go on from where an earlier page ended.")
@limit_option(100)
def dead_letters_command(id: str | None, after: str | None, limit: int) -> None:
    """List messages that could not be applied, oldest first: all of them, or those of the instance ID."""
    with existing_engine() as engine:
        if id is not None:
            engine.get(id)  # a mistyped id must not pass for a healthy instance
        found = engine.dead_letters(id, after=after, limit=limit + 1)
    header = ["ID", "INSTANCE", "TIME", "EVENT", "ERROR"]
    output.page(found, limit, "dead letters", header, _row, lambda letter: letter.id)


def _row(it: DeadLetter) -> list[output.Cell]:
    return [it.id, it.instance_id or str(it.key or "-"), iso(it.at), _content(it), text.failure(it.error)]


def _owner(engine: Engine, letter: str) -> str | None:
    """The instance that holds a dead letter, if one does."""
    found = Backend(engine).dead_letter(letter)
    return found[1] if found else None


def _report(engine: Engine, verb: str, letter: str, owner: str | None) -> None:
    if owner is None:
        output.result({"dead_letter": letter}, f"{verb} the dead letter ", (letter, "bold"))
    else:
        output.changed(f"{verb} the dead letter of", engine.get(owner))
