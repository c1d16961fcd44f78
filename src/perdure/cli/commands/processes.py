"""The commands that run until a signal."""

from collections.abc import Callable
from typing import Any

import click

from perdure.cli.application import Application, application
from perdure.cli.charts import machines_in
from perdure.cli.log import log_service
from perdure.cli.options import Function, checked, given, subcommand, together
from perdure.cli.target import engine_of
from perdure.service.assembly import chosen_parts, serve
from perdure.service.config import READERS, Config, read_config


def setting(flag: str, metavar: str, help: str, name: str | None = None, **more: Any) -> Callable[[Function], Function]:
    """A flag that is checked now, so that a bad value is a usage error, and read with the other settings."""
    key = name or flag.removeprefix("--").replace("-", "_")

    def check(value: Any) -> Any:
        READERS[key](value)
        return value or None

    return click.option(flag, key, metavar=metavar, help=help, callback=checked(check), **more)


worker_settings = together(
    setting("--chart", "CHART", "Serve module:name, or a chart file that needs no functions.", "charts", multiple=True),
    setting("--grace", "DURATION", "How long running functions get to finish after a signal. By default 30s."),
    setting("--max-concurrent-jobs", "N", "How many functions run at once. By default 100."),
    setting("--only-functions", "NAMES", "Run only these actions and actors, with commas between them."),
    setting("--exclude-functions", "NAMES", "Leave these actions and actors to other workers."),
    setting("--lease", "DURATION", "How long after a worker's death its work is taken over. By default 30s."),
    setting("--reorder-window", "DURATION", "How long an event with a timestamp waits for earlier ones."),
    setting("--publish-to", "URL", "The broker that emitted events are published to."),
    setting("--metrics-port", "PORT", "Serve Prometheus metrics on a port of their own."),
    setting("--log-level", "LEVEL", "debug, info (the default), warning or error."),
    setting("--log-format", "FORMAT", "json or text."),
)


def _run(app: Application, config: Config, parts: tuple[str, ...], log_format: str, until_idle: bool = False) -> None:
    log_service(config.log_level, config.log_format or log_format, config.token)
    with engine_of(app, [each for source in config.charts for each in machines_in(source)]) as engine:
        ended_well = serve(engine, config, parts, app.loop, until_idle)
    if not ended_well:
        raise click.exceptions.Exit(1)


@subcommand(has_json=False)
@click.option("--until-idle", is_flag=True, help="Exit once nothing is due or running.")
@worker_settings
def worker_command(until_idle: bool, **flags: Any) -> None:
    """Run the actions, actors, timers and queued events of the charts from --app and --chart.

    SIGTERM or SIGINT stops it once the running functions have finished. A second signal stops it at once.
    """
    config = read_config(given("config"), flags)
    with application() as app:
        if not (config.charts or app.machines):
            raise click.UsageError("a worker needs charts; give --app with machines, or --chart")
        _run(app, config, ("worker",), "text", until_idle)


@subcommand(has_json=False)
@setting("--only", "PARTS", "Run only these of api, worker and consumer, with commas between them.", "parts")
@setting("--host", "ADDRESS", "By default 127.0.0.1. Any but a loopback address needs PERDURE_TOKEN.")
@setting("--port", "PORT", "By default 8000; 0 takes a free one.")
@click.option("--read-only", is_flag=True, help="Refuse changes over HTTP. Only the API runs, unless --only says more.")
@setting("--event-queue", "URL", "A broker to consume from. By default EVENT_QUEUE.", multiple=True)
@setting("--message-fields", "JSON", 'Where messages have their fields, such as {"instance_id": "job_id"}.')
@setting("--start-chart", "ID", "The chart to start for a message whose instance is unknown.")
@setting("--message-key", "CHART.NAME", "The correlation key whose value a message has as its key, such as claim.ref.")
@setting("--message-hold", "DURATION", "How long a message for a key that no instance has is held.")
@setting("--replay-from", "OFFSET", "Read Kafka's partitions again from this offset, or from those in 0:1000,1:900.")
@worker_settings
def serve_command(read_only: bool, **flags: Any) -> None:
    """Run the HTTP API with the inspector, a worker and the brokers' consumers.

    Settings come from config.json, the environment and flags, in rising precedence. SIGTERM or SIGINT stops it once
    running work has finished. If one part fails, the others are stopped and the exit status is 1.
    """
    config = read_config(given("config"), {**flags, "read_only": read_only or None})
    parts = chosen_parts(config)
    with application() as app:
        _run(app, config, parts, "json")
