"""`manage.py perdure`: the `perdure` command, on the project's engine."""

import argparse
import sys
from contextlib import redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand

from perdure.cli import COMMANDS, main
from perdure.django.engines import for_commands


class Command(BaseCommand):
    help = f"Runs a command of perdure on this project's charts and database: {', '.join(COMMANDS)}."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND", help="The command and its arguments.")

    def handle(self, *arguments: str, **options: Any) -> None:
        app = f"{for_commands.__module__}:{for_commands.__name__}"
        try:
            with redirect_stdout(options.get("stdout") or sys.stdout):
                main(["--app", app, *(arguments or ["--help"])], "manage.py perdure")
        except SystemExit as end:
            # click exits after a success too, which would end the caller of `call_command`.
            if end.code:
                raise
