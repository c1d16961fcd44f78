from typing import Any, BinaryIO

import click

from perdure.chart.durations import instant
from perdure.chart.records import as_event
from perdure.cli import output
from perdure.cli.inputs import json_values, located, message_of, name_of, parse_event, read_text
from perdure.cli.options import MAX_COUNT, bad_parameter, checked, duration_option, json_option, subcommand, wants_json
from perdure.cli.target import existing_engine
from perdure.engine.plain import plain
from perdure.engine.records import Message, Receipt


@subcommand()
@click.argument("id", required=False)
@click.argument("event", required=False)
@json_option("--data", "The event's fields.")
@click.option("--event-id", metavar="ID", help="Apply the event once, however often it is sent with this id.")
@click.option("--sequence-id", type=click.IntRange(1, MAX_COUNT**2), metavar="N", help="Its place in a sequence.")
@click.option("--file", type=click.File("rb"), help="Read events as JSON lines or a JSON list; - is standard input.")
@click.option("--queue", is_flag=True, help="Store it for a worker to apply.")
@duration_option("--after", "Have a worker send it after this long.")
@click.option("--at", metavar="TIME", callback=checked(instant), help="Or at this time, such as 2030-01-31T09:00Z.")
@click.option("--name", metavar="NAME", help="With --after or --at: the name to replace or unschedule it by.")
def send_command(
    id: str | None,
    event: str | None,
    data: Any,
    event_id: str | None,
    sequence_id: int | None,
    file: BinaryIO | None,
    queue: bool,
    after: int | None,
    at: int | None,
    name: str | None,
) -> None:
    """Send EVENT, a type or a JSON object, to the instance ID.

    In a file, an entry is an event or {"instance_id": ..., "event": ..., "event_id": ...}. If every entry names its
    instance, leave ID out.
    """
    is_later = (after, at) != (None, None)
    if is_later and (None not in (after, at) or (file, sequence_id) != (None, None)):
        raise click.UsageError("give only one of --after and --at, and without --file or --sequence-id")
    if name is not None and not is_later:
        raise click.UsageError("--name is for an event with --after or --at")
    if file is not None:
        if (event, data, event_id, sequence_id) != (None, None, None, None):
            raise click.UsageError("with --file, events and their ids and data come from the file")
        _send_file(_messages(file, id), queue)
        return
    if id is None or event is None:
        raise click.UsageError("give an instance's ID and an EVENT, or --file")
    with bad_parameter("EVENT"):
        parsed = parse_event(event, data)
    with existing_engine() as engine:
        if is_later:
            engine.get(id)  # a mistyped id must not come to light only when the event is due
            output.scheduled(engine.send_later(id, parsed, after=after, at=at, name=name, event_id=event_id))
            return
        receipt = (engine.enqueue if queue else engine.send)(id, parsed, event_id, sequence_id)
    if wants_json():
        output.as_json({"instance_id": id, **plain(receipt)})
    else:
        output.table([_row(Message(id, parsed), receipt)])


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
        output.as_json([{"instance_id": message.instance_id, **plain(receipt)} for message, receipt in pairs])
    elif pairs:
        output.table(_row(*pair) for pair in pairs)
    else:
        output.note("The file has no events.")
    if failed := sum(receipt.outcome == "failed" for receipt in receipts):
        raise click.ClickException(f"{failed} of {len(receipts)} events failed")


def _row(message: Message, receipt: Receipt) -> list[output.Cell]:
    type = as_event(message.event)["type"]
    result = f"{receipt.snapshot.state} (version {receipt.version})" if receipt.snapshot else str(receipt.error)
    return [(str(message.instance_id), "bold"), type, output.styled(receipt.outcome), result]
