from dataclasses import replace
from typing import Any, BinaryIO

import click

from perdure.chart.durations import instant, precise_instant
from perdure.chart.writing import as_event
from perdure.cli import output
from perdure.cli.inputs import json_values, located, message_of, name_of, parse_event, read_text
from perdure.cli.options import (
    MAX_COUNT,
    bad_parameter,
    by_option,
    checked,
    duration_option,
    instance_named,
    json_option,
    key_option,
    login_name,
    reason_option,
    subcommand,
    wants_json,
)
from perdure.cli.target import existing_engine
from perdure.engine.plain import plain
from perdure.engine.records import Key, Message, Receipt
from perdure.errors import Refusal


@subcommand()
@click.argument("id", required=False)
@click.argument("event", required=False)
@json_option("--data", "The event's fields.")
@key_option
@duration_option("--hold", "With --key: if no instance has it yet, how long the event waits for one.")
@click.option("--event-id", metavar="ID", help="Apply the event once, however often it is sent with this id.")
@click.option("--sequence-id", type=click.IntRange(1, MAX_COUNT**2), metavar="N", help="Its place in a sequence.")
@click.option(
    "--timestamp", metavar="TIME", callback=checked(precise_instant), help="Or when it happened, which orders it."
)
@click.option("--source", metavar="NAME", help="The sender whose sequence or timestamps these are.")
@click.option("--file", type=click.File("rb"), help="Read events as JSON lines or a JSON list; - is standard input.")
@click.option("--queue", is_flag=True, help="Store it for a worker to apply.")
@click.option("--strict", is_flag=True, help="Apply or defer it now, or else fail and store nothing.")
@duration_option("--after", "Have a worker send it after this long.")
@click.option("--at", metavar="TIME", callback=checked(instant), help="Or at this time, such as 2030-01-31T09:00Z.")
@click.option("--name", metavar="NAME", help="With --after or --at: the name to replace or unschedule it by.")
@by_option
@reason_option
def send_command(
    id: str | None,
    event: str | None,
    data: Any,
    key: tuple[str, str] | None,
    hold: int | None,
    event_id: str | None,
    sequence_id: int | None,
    timestamp: float | None,
    source: str | None,
    file: BinaryIO | None,
    queue: bool,
    strict: bool,
    after: int | None,
    at: int | None,
    name: str | None,
    by: str | None,
    reason: str | None,
) -> None:
    """Send EVENT, a type or a JSON object, to the instance ID.

    In a file, an entry is an event or {"instance_id": ..., "event": ..., "event_id": ...}. If every entry names its
    instance, leave ID out.
    """
    is_later = (after, at) != (None, None)
    if is_later and (None not in (after, at) or (file, sequence_id) != (None, None)):
        raise click.UsageError("give only one of --after and --at, and without --file or --sequence-id")
    if (timestamp, source) != (None, None) and (is_later or file is not None):
        raise click.UsageError("--timestamp and --source do not go with --file, --after or --at")
    if name is not None and not is_later:
        raise click.UsageError("--name is for an event with --after or --at")
    if strict and (queue or is_later):
        raise click.UsageError("--strict is for an event that is sent now, and not with --queue, --after or --at")
    if (key, hold) != (None, None) and (key is None or is_later or file is not None):
        raise click.UsageError("--hold needs --key, and neither goes with --file, --after or --at")
    if reason is not None and hold is not None:
        raise click.UsageError("--reason is recorded with an instance now, so not with --hold")
    by = None if hold is not None else by or login_name()
    if file is not None:
        if (event, data, event_id, sequence_id) != (None, None, None, None):
            raise click.UsageError("with --file, events and their ids and data come from the file")
        # A file may be a whole feed, so its events are recorded as an operator's only if there is a reason.
        messages = [replace(each, by=by, reason=reason) if reason else each for each in _messages(file, id)]
        _send_file([replace(each, strict=True) for each in messages] if strict else messages, queue)
        return
    if id is None or event is None:
        raise click.UsageError("give an instance's ID and an EVENT, or --file")
    with bad_parameter("EVENT"):
        parsed = parse_event(event, data)
    with existing_engine() as engine:
        if is_later:
            engine.get(id)  # a mistyped id must not come to light only when the event is due
            later = engine.send_later(
                id, parsed, after=after, at=at, name=name, event_id=event_id, by=by, reason=reason
            )
            output.scheduled(later)
            return
        message = Message(
            instance_named(id, key),
            parsed,
            event_id,
            sequence_id,
            source=source,
            timestamp=timestamp,
            strict=strict,
            hold=hold,
            by=by,
            reason=reason,
        )
        [receipt] = engine.send_many([message], queued=queue)
    # A script that asks for JSON is given the kind of a refusal, and not only its words.
    if wants_json() and (receipt.error is None or isinstance(receipt.error, Refusal)):
        output.as_json(_plain(message, receipt))
    elif receipt.error is None:
        output.table([_row(message, receipt)])
    if receipt.error is not None:
        raise receipt.error


@subcommand()
@click.argument("id")
@click.argument("event")
@json_option("--data", "The event's fields.")
@key_option
def can_command(id: str, event: str, data: Any, key: tuple[str, str] | None) -> None:
    """Say whether the instance ID would take EVENT now. Guards are run, and nothing is written.

    The exit status is 1 if it would not.
    """
    with bad_parameter("EVENT"):
        parsed = parse_event(event, data)
    with existing_engine() as engine:
        verdict = engine.can(instance_named(id, key), parsed)
    if verdict.reason is None:
        output.result(verdict, ("yes", "green"))
    else:
        output.result(verdict, ("no", "red"), f" ({verdict.reason.kind}): {verdict.reason}")
        click.get_current_context().exit(1)


def _messages(file: BinaryIO, id: str | None) -> list[Message]:
    """The whole file is read first, so that nothing is sent from one that is malformed."""
    messages = []
    for place, entry in json_values(read_text(file), name_of(file)):
        with located(place):
            messages.append(message_of(entry, id))
    return messages


def _send_file(messages: list[Message], queue: bool) -> None:
    with existing_engine() as engine:
        receipts = engine.send_many(messages, queued=queue)
    pairs = list(zip(messages, receipts, strict=True))
    if wants_json():
        output.as_json([_plain(*pair) for pair in pairs])
    elif pairs:
        output.table(_row(*pair) for pair in pairs)
    else:
        output.note("The file has no events.")
    if failed := sum(receipt.outcome == "failed" for receipt in receipts):
        raise click.ClickException(f"{failed} of {len(receipts)} events failed")


def _plain(message: Message, receipt: Receipt) -> dict[str, Any]:
    return {
        "key" if isinstance(message.instance_id, Key) else "instance_id": plain(message.instance_id),
        **plain(receipt),
    }


def _row(message: Message, receipt: Receipt) -> list[output.Cell]:
    type = as_event(message.event)["type"]
    result = str(receipt.error or "held until an instance takes the key")
    if receipt.snapshot:
        result = f"{receipt.snapshot.state} (version {receipt.version})"
    if receipt.reason is not None:
        output.note(f"{message.instance_id}: {receipt.reason}")
    return [(str(message.instance_id), "bold"), type, output.styled(receipt.outcome), result]
