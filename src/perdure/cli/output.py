"""Printing. Every piece of text passes through `safe`, and none is read as markup."""

import json
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.text import Text

from perdure.chart.durations import iso
from perdure.cli.options import wants_json
from perdure.cli.text import safe, schedule_action
from perdure.engine.plain import plain
from perdure.engine.records import Instance, Schedule

# Text, or text and its style.
Cell = str | tuple[str, str]
Item = TypeVar("Item")

_WIDEST_PADDED = 60
_STYLES = {
    **dict.fromkeys(("done", "applied"), "green"),
    **dict.fromkeys(("ignored", "stale", "late", "stopped", "duplicate"), "yellow"),
    **dict.fromkeys(("error", "failed", "incident"), "red"),
}


def _text(cell: Cell) -> Text:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(safe(text), style)


def styled(word: str) -> Cell:
    """A status or an outcome, in its colour."""
    return word, _STYLES.get(word, "cyan")


def status_of(instance: Instance) -> Cell:
    return styled("incident" if instance.incident else "paused" if instance.paused else instance.status)


def line(*cells: Cell) -> None:
    Console(soft_wrap=True).print(Text().join(map(_text, cells)))


def note(text: str) -> None:
    click.echo(safe(text), err=True)


def table(rows: Iterable[Sequence[Cell]], header: Sequence[str] = ()) -> None:
    """Nothing is cut or wrapped, so that an id can be copied and a row can be found with grep."""
    heading = [[Text(name, "bold") for name in header]] if header else []
    grid = heading + [[_text(cell) for cell in row] for row in rows]
    widths = [min(max(cell.cell_len for cell in column), _WIDEST_PADDED) for column in zip(*grid, strict=True)]
    console = Console(soft_wrap=True)
    for row in grid:
        for cell, width in zip(row, widths, strict=True):
            cell.pad_right(max(width - cell.cell_len, 0))
        joined = Text("  ").join(row)
        joined.rstrip()
        console.print(joined)


def as_json(value: Any) -> None:
    click.echo(json.dumps(plain(value), indent=2))


def listing(items: list[Item], header: Sequence[str], row: Callable[[Item], Sequence[Cell]], if_none: str) -> None:
    if wants_json():
        as_json(items)
    elif items:
        table(map(row, items), header)
    else:
        note(if_none)


def page(
    found: list[Item],
    limit: int,
    noun: str,
    header: Sequence[str],
    row: Callable[[Item], Sequence[Cell]],
    cursor: Callable[[Item], str],
) -> None:
    """`found` has one item more than the `limit` if another page follows."""
    listing(found[:limit], header, row, f"No {noun}.")
    if len(found) > limit:
        note(f"There are more: add --after {shlex.quote(cursor(found[limit - 1]))}")


def result(value: Any, *cells: Cell) -> None:
    """What a command did: `value` with `--json`, and otherwise a line of `cells`."""
    if wants_json():
        as_json(value)
    else:
        line(*cells)


def scheduled(schedule: Schedule) -> None:
    when = f"{'next ' if schedule.cron else ''}at {iso(schedule.due)}"
    result(schedule, "Scheduled ", (schedule.name, "bold"), f": {schedule_action(schedule)}, {when}")


def changed(verb: str, instance: Instance) -> None:
    result(instance, f"{verb} ", (instance.id, "bold"), f": {instance.state} (", status_of(instance), ")")
