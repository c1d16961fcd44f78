"""Choosing instances by the filters of `list`, and asking before they are changed."""

from typing import Any

import click

from perdure.cli.options import checked, duration_option, together
from perdure.cli.reports import counted
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.texts import where_of

_MAX_COUNTED = 1000

yes_flag = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


filter_options = together(
    click.option("--state", metavar="PATH", help="Only those in this state, or in one inside it."),
    duration_option("--older-than", "Only those that have been in their state this long."),
    click.option("--incident", is_flag=True, help="Only those with an incident."),
    click.option("--paused", is_flag=True, help="Only those that are paused."),
    click.option("--parent", metavar="ID", help="Only the children of this instance."),
    click.option("--version", metavar="VERSION", help="Only those on this version of their chart, or this hash."),
    click.option("--id-prefix", metavar="TEXT", help="Only those whose id starts with this."),
    click.option("--search", metavar="TEXT", help="Only those with this in their id, or as an indexed field or key."),
    click.option(
        "--where",
        metavar="FIELD=VALUE",
        multiple=True,
        callback=checked(lambda terms: where_of(terms) or None),
        help="Only those whose indexed field fits, as in team=a, cents__gte=90, team__in=a,b or ref=null.",
    ),
)


def chosen(filters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None and value is not False}


def confirm(engine: Engine, verb: str, filters: dict[str, Any]) -> None:
    count = len(Backend(engine).outlines(None, _MAX_COUNTED + 1, **filters))
    if count:
        amount = f"more than {counted(_MAX_COUNTED)}" if count > _MAX_COUNTED else counted(count)
        click.confirm(f"{verb} {amount}?", abort=True, err=True)
