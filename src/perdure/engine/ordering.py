"""Putting events in their sender's order, by sequence number or by timestamp, for each source apart."""

from typing import Any, Literal

from perdure.chart.data import dumps, loads
from perdure.engine.run import Run
from perdure.errors import DataError

MAX_EARLY_EVENTS = 10_000
MAX_SOURCES = 1000


def _check_room(known: dict[str, Any], source: str) -> None:
    if source not in known and len(known) >= MAX_SOURCES:
        raise DataError(f"an instance may have at most {MAX_SOURCES:,} sources")


def is_stale(run: Run, source: str, timestamp: int) -> bool:
    known = run.agenda.notes.get("timestamps", {})
    _check_room(known, source)
    return bool(timestamp < known.get(source, timestamp))


def note_timestamp(run: Run, source: str, timestamp: int) -> None:
    run.agenda.notes.setdefault("timestamps", {})[source] = timestamp


def judge(run: Run, source: str, number: int) -> Literal["next", "early", "duplicate", "stale"]:
    """A number that an operator gave up on is stale."""
    known = run.agenda.notes.get("sequences", {})
    _check_room(known, source)
    sequence = known.get(source, {"next": 1})
    if number == sequence["next"]:
        return "next"
    if any(first <= number < end for first, end in sequence.get("skipped", ())):
        return "stale"
    early = sequence.get("early", ())
    if number < sequence["next"] or number in early:
        return "duplicate"
    if len(early) >= MAX_EARLY_EVENTS:
        raise DataError(f"{MAX_EARLY_EVENTS:,} events wait for number {sequence['next']} already, which is the limit")
    return "early"


def _sequence(run: Run, source: str) -> dict[str, Any]:
    found: dict[str, Any] = run.agenda.notes.setdefault("sequences", {}).setdefault(source, {"next": 1})
    return found


def keep_early(run: Run, source: str, number: int, item: dict[str, Any]) -> None:
    sequence = _sequence(run, source)
    sequence.setdefault("early", []).append(number)
    sequence.setdefault("deadline", run.now + run.settings.gap_timeout)
    run.pages.write(f"early {source}", number, dumps(item))


def move_on(run: Run, source: str, number: int) -> bool:
    """Make `number` the next one expected. Say whether that let early events into the inbox."""
    sequence = _sequence(run, source)
    early, end = set(sequence.pop("early", ())), number
    while end in early:
        early.remove(end)
        end += 1
    for item in _take_early(run, f"early {source}", number, end):
        run.agenda.inbox.append({**item, "at": run.now})
    sequence.pop("gap", None)
    sequence.pop("deadline", None)
    sequence["next"] = end
    if early:
        sequence.update(early=sorted(early), deadline=run.now + run.settings.gap_timeout)
    return end > number


def _take_early(run: Run, spool: str, first: int, end: int) -> list[Any]:
    return [loads(body) for number in range(first, end) for body in run.pages.take(spool, number, number + 1)]


def report_gaps(run: Run) -> None:
    """A gap is an incident that blocks nothing else, and that ends when the missing event comes."""
    for source, sequence in run.agenda.notes["sequences"].items():
        if sequence.get("deadline", run.now + 1) <= run.now:
            del sequence["deadline"]
            missing, of = sequence["next"], f" of source {source!r}" if source else ""
            message = f"event {missing}{of} has not come, and {len(sequence['early'])} later ones wait for it"
            error = {"type": "SequenceGap", "message": message, "data": {"source": source or None, "missing": missing}}
            sequence["gap"] = run.incident("gap", source, {"error": error, "traceback": None})


def end_gaps(run: Run) -> None:
    """A finished instance takes no event, so its early ones stop waiting for those that are missing."""
    for source, sequence in run.agenda.notes.get("sequences", {}).items():
        while "early" in sequence:
            skip_gap(run, source)


def gap_deadlines(run: Run) -> list[int]:
    return [each["deadline"] for each in run.agenda.notes["sequences"].values() if "deadline" in each]


def wait_again(run: Run, source: str) -> None:
    move_on(run, source, _sequence(run, source)["next"])


def skip_gap(run: Run, source: str) -> None:
    sequence = _sequence(run, source)
    sequence.setdefault("skipped", []).append([sequence["next"], min(sequence["early"])])
    move_on(run, source, min(sequence["early"]))
