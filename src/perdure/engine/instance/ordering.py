"""Putting events in their sender's order by sequence number, for each source apart. `window.py` is for timestamps."""

from collections.abc import Collection
from typing import Literal

from perdure.chart.data import dumps, loads
from perdure.durable.agenda import Arrival
from perdure.engine.instance import codec
from perdure.engine.instance.agenda import Sequence
from perdure.engine.instance.faults import own_fault
from perdure.engine.instance.loaded import LoadedInstance
from perdure.errors import DataError

MAX_EARLY_EVENTS = 10_000
MAX_SOURCES = 1000


def check_room(known: Collection[str], source: str) -> None:
    if source not in known and len(known) >= MAX_SOURCES:
        raise DataError(f"an instance may have at most {MAX_SOURCES:,} sources")


def judge(instance: LoadedInstance, source: str, number: int) -> Literal["next", "early", "duplicate", "stale"]:
    """A number that an operator gave up on is stale."""
    check_room(instance.agenda.sequences, source)
    sequence = instance.agenda.sequences.get(source) or Sequence()
    if number == sequence.next:
        return "next"
    if any(first <= number < end for first, end in sequence.skipped):
        return "stale"
    if number < sequence.next or number in sequence.early:
        return "duplicate"
    if len(sequence.early) >= MAX_EARLY_EVENTS:
        raise DataError(f"{MAX_EARLY_EVENTS:,} events wait for number {sequence.next} already, which is the limit")
    return "early"


def keep_early(instance: LoadedInstance, source: str, number: int, arrival: Arrival) -> None:
    sequence = instance.agenda.sequences.setdefault(source, Sequence())
    sequence.early.append(number)
    if sequence.deadline is None:
        sequence.deadline = instance.now + instance.settings.gap_timeout
    instance.pages.write(f"early {source}", number, dumps(codec.encode_arrival(arrival)))


def move_on(instance: LoadedInstance, source: str, number: int) -> bool:
    """Make `number` the next one expected. The result says whether that let early events into the inbox."""
    sequence = instance.agenda.sequences.setdefault(source, Sequence())
    early, sequence.next = set(sequence.early), number
    while sequence.next in early:
        [text] = instance.pages.take(f"early {source}", sequence.next, sequence.next + 1)
        instance.agenda.inbox.append(codec.decode_arrival(loads(text) | {"at": instance.now}))
        early.remove(sequence.next)
        sequence.next += 1
    sequence.early, sequence.gap = sorted(early), None
    sequence.deadline = instance.now + instance.settings.gap_timeout if early else None
    return sequence.next > number


def report_gaps(instance: LoadedInstance) -> None:
    """A gap is an incident that blocks nothing else, and that ends when the missing event comes."""
    for source, sequence in instance.agenda.sequences.items():
        if sequence.deadline is not None and sequence.deadline <= instance.now:
            of = f" of source {source!r}" if source else ""
            message = f"event {sequence.next}{of} has not come, and {len(sequence.early)} later ones wait for it"
            fault = own_fault("SequenceGap", message, {"source": source or None, "missing": sequence.next})
            sequence.deadline, sequence.gap = None, instance.new_incident("gap", source, fault)


def end_gaps(instance: LoadedInstance) -> None:
    """A finished instance takes no event, so its early ones stop waiting for those that are missing."""
    for source, sequence in instance.agenda.sequences.items():
        while sequence.early:
            skip_gap(instance, source)


def wait_again(instance: LoadedInstance, source: str) -> None:
    move_on(instance, source, instance.agenda.sequences[source].next)


def skip_gap(instance: LoadedInstance, source: str) -> None:
    sequence = instance.agenda.sequences[source]
    sequence.skipped.append([sequence.next, min(sequence.early)])
    move_on(instance, source, min(sequence.early))
