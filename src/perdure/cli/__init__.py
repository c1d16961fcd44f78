"""The `perdure` command. A subcommand is a line in `COMMANDS`, and a `<name>_command` in the module named there."""

import importlib
import io
import sys
from typing import Any

import click

from perdure.chart.problems import suggest
from perdure.cli.options import TARGET_OPTIONS
from perdure.cli.text import safe, safe_lines
from perdure.errors import ChartError, PerdureError

# By name: the module in `commands`, and the summary. They are here so that `--help` need import none of the modules.
COMMANDS = {
    "start": ("instances", "Start an instance of a chart."),
    "send": ("send", "Send an event, or a file of events."),
    "can": ("send", "Say whether an instance would take an event now, or why not."),
    "show": ("show", "Show an instance, and what it waits for."),
    "list": ("instances", "List instances."),
    "history": ("instances", "Show an instance's journal."),
    "audit": ("instances", "List what operators have done, and why."),
    "stream": ("instances", "Follow an instance's changes, emitted events and progress."),
    "limits": ("instances", "Show the limits, and the work that runs and waits under each."),
    "traffic": ("overview", "Count the changes of state that a chart's instances have made lately."),
    "workers": ("overview", "List the workers, and say which are alive."),
    "worker": ("processes", "Run effects, timers and queued events."),
    "serve": ("processes", "Run the HTTP API, a worker and the brokers' consumers."),
    "retry": ("incidents", "Try an incident's work, or a dead letter, again."),
    "skip": ("incidents", "Go on without what failed, or discard a dead letter."),
    "cancel": ("control", "Stop an instance and its children."),
    "pause": ("control", "Hold an instance's events, timers and effects."),
    "resume": ("control", "Let a paused instance go on."),
    "edit": ("control", "Change an instance's context, with a reason."),
    "rollback": ("control", "Return an instance to an earlier version."),
    "fork": ("control", "Start a new instance from a version of another."),
    "migrate": ("maintenance", "Move live instances to a new version of their chart."),
    "verify": ("maintenance", "Compare stored states with their journals."),
    "rebuild": ("maintenance", "Restore stored states from their journals."),
    "purge": ("maintenance", "Delete instances that finished long ago."),
    "trim": ("maintenance", "Drop the beginning of long journals."),
    "erase": ("control", "Delete one instance for good, with its children."),
    "reencrypt": ("maintenance", "Write all stored data again under the first encryption key."),
    "export": ("maintenance", "Write the database as JSON Lines."),
    "import": ("maintenance", "Add an export to the database."),
    "dead-letters": ("incidents", "List messages that could not be applied."),
    "schedule": ("schedules", "Start an instance or send an event on a cron expression."),
    "schedules": ("schedules", "List schedules and delayed events."),
    "unschedule": ("schedules", "End a schedule, or withdraw a delayed event."),
    "check": ("check", "Find the faults of a chart, and the live instances that do not fit it."),
    "prove": ("prove", "Explore every way that a chart can go, and show the shortest that breaks it."),
    "paths": ("simulate", "Print the shortest path to each state and transition."),
    "diagram": ("diagram", "Draw a chart, or write it as XState JSON."),
    "schema": ("schema", "Print the JSON Schema of charts, for an editor."),
    "simulate": ("simulate", "Run a chart in memory, on virtual time."),
    "demo": ("demo", "Watch an order survive the death of its worker."),
}


class _Commands(click.Group):
    """Imports a subcommand only to run it, and turns perdure's errors into messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if not ctx.resilient_parsing and (near := suggest(cmd_name, COMMANDS)):
                ctx.fail(f"No such command {cmd_name!r}; {near}")
            return None
        module = importlib.import_module(f"{__name__}.commands.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, f"{cmd_name.replace('-', '_')}_command")
        command.name = cmd_name
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ChartError as error:
            raise click.ClickException("\n       ".join(safe(str(each)) for each in error.problems)) from None
        except PerdureError as error:
            raise click.ClickException(safe(str(error))) from None
        except click.UsageError as error:
            raise click.UsageError(safe_lines(error.format_message()), error.ctx) from None
        except click.ClickException as error:
            raise click.ClickException(safe_lines(error.format_message())) from None


_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


@click.group(cls=_Commands, params=[*TARGET_OPTIONS], context_settings=_SETTINGS)
@click.version_option(package_name="perdure")
def main() -> None:
    """Run statecharts durably, and look after their instances."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
