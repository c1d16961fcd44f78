"""The options and kinds of argument that commands share."""

import getpass
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce, wraps
from typing import Any, TypeVar, get_args

import click

from perdure.cli.inputs import parse_json
from perdure.engine.arguments import Attribution
from perdure.engine.records import Key
from perdure.engine.texts import key_of, split_key_name
from perdure.errors import DataError
from perdure.service.values import duration

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_COUNT = 1_000_000_000


@contextmanager
def bad_parameter(name: str | None = None) -> Iterator[None]:
    """Turn bad data into a usage error. In a parameter's callback, click knows the `name` itself."""
    try:
        yield
    except DataError as error:
        raise click.BadParameter(str(error), param_hint=name) from None


def checked(read: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback that reads a parameter, so that a bad value is a usage error."""

    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        with bad_parameter():
            return None if value is None else read(value)

    return callback


def json_option(flag: str, help: str, *name: str) -> Callable[[Function], Function]:
    return click.option(flag, *name, metavar="JSON", callback=checked(parse_json), help=help)


def duration_option(flag: str, help: str) -> Callable[[Function], Function]:
    return click.option(flag, metavar="DURATION", callback=checked(duration), help=help)


def choice_option(flag: str, literal: Any, help: str, default: str | None = None) -> Callable[[Function], Function]:
    return click.option(flag, type=click.Choice(get_args(literal)), default=default, show_default=True, help=help)


def together(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """One decorator for several options, which the help lists in this order."""
    return lambda function: reduce(lambda inner, option: option(inner), reversed(options), function)


key_option = click.option(
    "--key",
    metavar="CHART.NAME",
    callback=checked(split_key_name),
    help="ID is the value of this correlation key, such as claim.ref.",
)


def instance_named(id: str, key: tuple[str, str] | None) -> str | Key:
    return id if key is None else key_of(id, key)


vacuum_option = click.option(
    "--vacuum/--no-vacuum", default=True, help="On SQLite, whether to rewrite the file, so that old bytes leave it."
)


def login_name() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return "the command"


by_option = click.option("--by", metavar="NAME", help="Who acts. By default your login name.")
reason_option = click.option("--reason", metavar="TEXT", help="Why, for the audit log.")


def attributed(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--by` and `--reason`, which the command is given together as `who`."""

    @wraps(command)
    def with_who(by: str | None, reason: str | None, **options: Any) -> None:
        command(who=Attribution(by=by or login_name(), reason=reason), **options)

    return by_option(reason_option(with_who))


def limit_option(default: int | None) -> Callable[[Function], Function]:
    kind = click.IntRange(1, MAX_COUNT)
    return click.option("--limit", type=kind, metavar="N", default=default, show_default=True, help="Show at most N.")


def _remember(context: click.Context, parameter: click.Parameter, value: str | bool | None) -> None:
    if value is not None:
        context.meta[f"perdure.{parameter.name}"] = value


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("perdure.json"))


def given(name: str) -> str | None:
    """The value of `--db`, `--schema`, `--config` or `--app`, from before the subcommand's name or after it."""
    value: str | None = click.get_current_context().meta.get(f"perdure.{name}")
    return value


_JSON_FLAG = click.Option(["--json"], is_flag=True, expose_value=False, callback=_remember, help="Print JSON.")
TARGET_OPTIONS = [
    click.Option([flag], metavar=metavar, expose_value=False, callback=_remember, help=help)
    for flag, metavar, help in (
        ("--db", "URL", "The database. By default that of --app's engine, DATABASE_URL, or sqlite:///perdure.db."),
        ("--schema", "NAME", "The schema on PostgreSQL. By default that of --app's engine, or perdure."),
        ("--config", "FILE", "The settings. By default config.json, if it is there; '' for none."),
        ("--app", "MODULE:NAME", "Your engine or machines, or a factory or context manager that gives them."),
    )
]


def subcommand(has_json: bool = True) -> Callable[[Callable[..., Any]], click.Command]:
    """As `click.command`, with the options that all subcommands share after its own."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        command = click.command(function)
        command.params += [_JSON_FLAG, *TARGET_OPTIONS] if has_json else TARGET_OPTIONS
        return command

    return decorate
