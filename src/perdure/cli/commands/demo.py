import sys
import tempfile
import threading
import time
import webbrowser
from contextlib import closing
from pathlib import Path

import click

from perdure.cli import output
from perdure.demo.scenario import run_scenario
from perdure.demo.traffic import serve_traffic

_STYLES = {"demo": "bold yellow", "chart": "cyan", "provider": "magenta", "result": "bold green"}


@click.command()
@click.option("--serve", is_flag=True, help="Open the inspector on a stream of orders instead. Needs the extra web.")
@click.option("--port", type=click.IntRange(0, 65535), help="For --serve. By default a free one.")
def demo_command(serve: bool, port: int | None) -> None:
    """Run two orders on a temporary SQLite file, and kill the worker in the middle of a payment."""
    if port is not None and not serve:
        raise click.UsageError("--port goes with --serve")
    with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder:
        if serve:
            raise click.exceptions.Exit(0 if serve_traffic(Path(folder), port or 0, _open) else 1)
        _print_scenario(Path(folder))


def _print_scenario(folder: Path) -> None:
    began = time.time()
    with closing(run_scenario(folder)) as lines:
        for line in lines:
            if line.source == "heading":
                output.line()
                output.line((line.text, "bold underline"))
            else:
                style = _STYLES[line.source]
                clock, source = (f"{line.at - began:5.1f}s  ", "dim"), (f"{line.source:<9} ", style)
                output.line(clock, source, (line.text, style if "bold" in style else ""))
    output.line()


def _open(url: str) -> None:
    click.echo(f"The inspector is at {url}\nPress Ctrl+C to stop. The orders are kept in a temporary file.")
    if sys.stdout.isatty():
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
