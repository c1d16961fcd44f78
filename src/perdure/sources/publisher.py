"""Publishing emitted events. The engine is the outbox: it calls after the commit, in order, and with retries."""

import sys
import threading
from contextlib import suppress

from perdure.chart.data import Event, dumps
from perdure.core.arguments import checks_arguments
from perdure.core.effect_info import EffectInfo
from perdure.errors import Failure
from perdure.sources.address import Address
from perdure.sources.broker import Broker, broker_at

# JSON may hold these as they are, but SQS refuses them.
_ESCAPES = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}


class Publisher:
    """Publishes emitted events: give it to `Engine(on_emit=...)`. It connects on first use, and after a failure.

    Args:
        url: The broker and its topic or queue.

    Raises:
        UsageError: The URL is unfit, or the broker's extra is not installed.
    """

    @checks_arguments
    def __init__(self, url: str) -> None:
        self._address = Address(url)
        broker_at(self._address)  # a bad URL is refused now
        self._broker: Broker | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Publisher({str(self._address)!r})"

    def __call__(self, event: Event, effect: EffectInfo) -> None:
        id, key, broker = effect.idempotency_key, effect.instance_id or "", None
        body = dumps({"instance_id": key, "event": event, "event_id": id}).translate(_ESCAPES).encode()
        try:
            broker = self._connected()
            broker.publish(body, id, key, _trace_headers())
        except Exception as error:
            self._drop(broker)
            reason = f"publishing to {self._address} failed: {self._address.explain(error)}"
            raise Failure(reason, "PublishError", retry=True) from None

    def close(self) -> None:
        """Close the connection. A later call connects again."""
        self._drop(self._broker)

    def _connected(self) -> Broker:
        with self._lock:
            if self._broker is None:
                broker = broker_at(self._address)
                try:
                    broker.open_to_publish()
                except BaseException:
                    with suppress(Exception):
                        broker.close()
                    raise
                self._broker = broker
            return self._broker

    def _drop(self, broker: Broker | None) -> None:
        with self._lock:
            if broker is None or broker is not self._broker:
                return
            self._broker = None
        with suppress(Exception):
            broker.close()


def _trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:  # or else no span can be open
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers
