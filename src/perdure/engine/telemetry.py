"""Prometheus metrics, and OpenTelemetry spans that are joined from a sender to the effects of its event."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from perdure.errors import extra
from perdure.logs import logger
from perdure.processes import may_be_signal

with extra("telemetry"):
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
    from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.005, 0.025, 0.1, 0.5, 1, 5, 30, 120, 600, 3600)
# No label has an id or an event's type, which outsiders choose, so the number of series is bounded.
_EVENTS = Counter("perdure_events", "Events that were journaled.", ["chart", "outcome"])
_COUNTERS = {
    "retry": Counter("perdure_retries", "Failed attempts that will be tried again.", ["chart"]),
    "incident": Counter("perdure_incidents", "Incidents that were opened.", ["chart"]),
    "dead letter": Counter("perdure_dead_letters", "Events that became dead letters.", ["chart"]),
    "lost lease": Counter("perdure_lost_leases", "Attempts whose worker was lost.", ["chart"]),
}
_DELAYS = {
    "lag": Histogram("perdure_event_lag_seconds", "How long stored events waited.", ["chart"], buckets=_SECONDS),
    "lateness": Histogram("perdure_timer_lateness_seconds", "How late timers fired.", ["chart"], buckets=_SECONDS),
}
_RUNNING = Gauge("perdure_limit_running", "Attempts under a function's limits, among all workers.", ["function"])
_WAITING = Gauge("perdure_limit_waiting", "Instances that wait behind a function's limits, up to 10,000.", ["function"])
_PROPAGATOR = TraceContextTextMapPropagator()
_TRACER = trace.get_tracer("perdure")


@contextmanager
def _harmless() -> Iterator[None]:
    """The application's span processors and exporters may raise, and the work that they observe must go on."""
    try:
        yield
    except BaseException as error:
        if may_be_signal(error):
            raise
        logger.warning("Telemetry could not be recorded", exc_info=True)


@_harmless()
def start_counters(charts: Iterable[str]) -> None:
    """Prometheus sees a rise only between two samples, so a counter has to be there at 0 before its first incident."""
    for chart in charts:
        for counter in _COUNTERS.values():
            counter.labels(chart)
    _COUNTERS["dead letter"].labels("")


@_harmless()
def count(chart: str, outcomes: Iterable[str], measures: Iterable[tuple[str, int]]) -> None:
    """Call it once a commit has succeeded. Delays are in milliseconds."""
    for outcome in outcomes:
        _EVENTS.labels(chart, outcome).inc()
    for name, value in measures:
        if name in _COUNTERS:
            _COUNTERS[name].labels(chart).inc(value)
        else:
            _DELAYS[name].labels(chart).observe(value / 1000)


@_harmless()
def measure_limit(function: str, running: int, waiting: int) -> None:
    _RUNNING.labels(function).set(running)
    _WAITING.labels(function).set(waiting)


def _context(parent: str | None) -> Any:
    return _PROPAGATOR.extract({"traceparent": parent}) if parent else None


@_harmless()
def sent(name: str, instance: str, parent: str | None) -> str | None:
    """Mark the sending of an event, under `parent` or the current span. Returns the parent for what follows from it."""
    span = _TRACER.start_span(name, _context(parent), trace.SpanKind.PRODUCER, {"perdure.instance_id": instance})
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
    span.end()
    return carrier.get("traceparent")


@contextmanager
def attempt(name: str, parent: str | None, **attributes: Any) -> Iterator[None]:
    named, span = {f"perdure.{key}": value for key, value in attributes.items()}, ExitStack()
    with _harmless():
        span.enter_context(_TRACER.start_as_current_span(name, _context(parent), trace.SpanKind.CONSUMER, named))
    try:
        yield
    finally:
        failure = sys.exc_info()
        with _harmless():
            span.__exit__(*failure)
