"""Putting a process together from its settings."""

import asyncio
import os
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec

from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.errors import UsageError, extra
from perdure.logs import logger
from perdure.service import listeners
from perdure.service.config import Config
from perdure.service.supervisor import Part, exit_soon, supervise
from perdure.sources import Consumer, Publisher
from perdure.sources.envelope import Decoder


def chosen_parts(config: Config) -> tuple[str, ...]:
    if config.parts is None:
        return ("api",) if config.read_only else ("api", "worker", *(["consumer"] if config.event_queue else []))
    if not config.parts:
        raise UsageError("parts is empty, so there is nothing to run")
    if "consumer" in config.parts and not config.event_queue:
        raise UsageError("a consumer needs a broker; give its URL in EVENT_QUEUE")
    return config.parts


def _configured(given: Engine, config: Config, stack: ExitStack) -> Engine:
    """A copy on the same store, with the settings that were given, and telemetry if it is installed or asked for."""
    backend = Backend(given)
    settings = config.over(backend.settings)
    if config.metrics_port is not None or (find_spec("prometheus_client") and find_spec("opentelemetry")):
        settings = replace(settings, telemetry=True)
    if config.publish_to is not None:
        settings = replace(settings, on_emit=stack.enter_context(closing(Publisher(config.publish_to))))
    engine = backend.derive(backend.machines, settings)
    # An API that runs alone reads a malformed dead letter again as the consumers would.
    Backend(engine).set_decoder(
        Decoder(None, config.message_fields, config.start_chart, config.message_key, config.message_hold)
    )
    return engine


def _consumer(engine: Engine, config: Config, url: str, name: str) -> tuple[Part, Callable[[], bool]]:
    offset = config.replay_from if url.startswith("kafka") else None
    consumer = Consumer(
        engine,
        url,
        fields=config.message_fields,
        start=config.start_chart,
        key=config.message_key,
        hold=config.message_hold,
        replay_from=offset,
    )
    return Part(name, consumer.run, lambda grace: consumer.stop()), lambda: consumer.is_connected


def serve(
    given: Engine,
    config: Config,
    names: Collection[str],
    loop: asyncio.AbstractEventLoop | None = None,
    until_idle: bool = False,
) -> bool:
    """Run the parts in `names`, and say whether they ended well. What can be refused is refused before any starts."""
    with ExitStack() as stack:
        if "api" in names:
            with extra("web"):
                import fastapi  # noqa: F401
        engine, parts, checks = _configured(given, config, stack), [], {}
        if "consumer" in names:
            if config.replay_from is not None and not any(url.startswith("kafka") for url in config.event_queue):
                raise UsageError("replay_from is an offset in Kafka, but EVENT_QUEUE has no kafka:// URL")
            for number, url in enumerate(config.event_queue, 1):
                name = "consumer" if len(config.event_queue) == 1 else f"consumer {number}"
                part, checks[name] = _consumer(engine, config, url, name)
                parts.append(part)
        if "api" in names:
            listener = stack.enter_context(listeners.listen(config, config.port))
            parts.append(listeners.api(engine, config, listener, checks))
        if config.metrics_port is not None:
            parts.append(listeners.metrics(config, stack.enter_context(listeners.listen(config, config.metrics_port))))
        if "worker" in names:
            if not Backend(engine).charts:
                logger.warning("The worker has no charts to run; give --app, --chart or the setting charts")
            worker = Backend(engine).create_worker(loop)
            parts.append(Part("worker", lambda: worker.run(until_idle), worker.stop, may_end=until_idle))
        charts = ", ".join(map(repr, Backend(engine).charts)) or "no charts"
        logger.info("Process %d (%s) is serving %s", os.getpid(), ", ".join(each.name for each in parts), charts)
        ended_well = supervise(parts, config.grace / 1000)
    if "worker" in names and worker.has_cut_off:
        exit_soon(int(not ended_well))
    logger.info("Process %d has stopped", os.getpid())
    return ended_well
