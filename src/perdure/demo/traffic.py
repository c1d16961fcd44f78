"""A shop with customers and a warehouse, so that the inspector has something to show."""

import random
import threading
from collections.abc import Callable
from pathlib import Path

from perdure.demo import order_machine
from perdure.demo.provider import Provider
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.logs import logger
from perdure.service import listeners
from perdure.service.config import Config
from perdure.service.supervisor import Part, supervise

_CARDS = ["good", "flaky", "good", "good", "declined", "flaky", "good", "flaky"]
_INITIAL_ORDERS = 16
_ORDERS = 2000


def serve_traffic(folder: Path, port: int, announce: Callable[[str], object]) -> bool:
    """Serve until a signal, and say whether all went well."""
    config, closed = Config(), threading.Event()
    engine = Engine(f"sqlite:///{folder / 'orders.db'}", [order_machine()], deps=Provider(folder / "provider.db", 4))
    # Orders fail on purpose, and the inspector shows them. So only the supervisor's own failures are logged.
    logger.logger.addFilter(lambda record: record.module == "supervisor")

    def customers() -> None:
        chance = random.Random(0)
        engine.send_later("order-999", "PACKED", after=0)
        for number in range(_ORDERS):
            _order(engine, number, chance)
            if number == _INITIAL_ORDERS:
                announce(f"{listeners.url_of(listener)}/ui/charts/order")
            if closed.wait(0 if number < _INITIAL_ORDERS else 2):
                return
        closed.wait()

    with engine, listeners.listen(config, port) as listener:
        api, worker = listeners.api(engine, config, listener, {}), Backend(engine).create_worker(None)
        shop = Part("shop", customers, lambda grace: closed.set())
        return supervise([api, Part("worker", lambda: worker.run(False), worker.stop), shop], grace=1)


def _order(engine: Engine, number: int, chance: random.Random) -> None:
    id, card = f"order-{1001 + number}", "unlucky" if number % 100 in (3, 11) else _CARDS[number % len(_CARDS)]
    cents = chance.randrange(500, 20_000, 50)
    engine.start("order", id, {"order": id, "cents": cents, "card": card, "ship_within": "90s"})
    # The rest are never packed, and are refunded at their deadline.
    if card in ("good", "flaky") and (roll := chance.random()) < 0.85:
        engine.send_later(id, "PACKED" if roll < 0.75 else "CANCEL", after=chance.randrange(7_000, 45_000))
