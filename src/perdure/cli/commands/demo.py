import sys
import tempfile
import threading
import time
import webbrowser
from contextlib import closing
from pathlib import Path

import click

from perdure.cli import output
from perdure.demo.story import tell
from perdure.demo.trade import trade

_STYLES = {"demo": "bold yellow", "chart": "cyan", "provider": "magenta", "result": "bold green"}


@click.command()
@click.option("--serve", is_flag=True, help="Open the inspector on a stream of orders instead. Needs the extra web.")
@click.option("--port", type=click.IntRange(0, 65535), help="For --serve. By default a free one.")
def demo_command(serve: bool, port: int | None) -> None:
    """Run two orders on a temporary SQLite file, and kill the worker in the middle of a payment."""
    if serve:
        with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder:
            raise click.exceptions.Exit(0 if trade(Path(folder), port or 0, _open) else 1)
    if port is not None:
        raise click.UsageError("--port goes with --serve")
    began = time.time()
    with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder, closing(tell(Path(folder))) as story:
        for line in story:
            if line.source == "heading":
                output.line()
                output.line((line.text, "bold underline"))
            else:
                clock, style = f"{line.at - began:5.1f}s  ", _STYLES[line.source]
                output.line(
                    (clock, "dim"), (f"{line.source:<9} ", style), (line.text, style if "bold" in style else "")
                )
    output.line()


def _open(url: str) -> None:
    click.echo(f"The inspector is at {url}\nPress Ctrl+C to stop. The orders are kept in a temporary file.")
    if sys.stdout.isatty():
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
