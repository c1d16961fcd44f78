"""The demo's two orders. Its lines come from the engine's journal, the provider's records and the worker's exit."""

import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from perdure.demo import order_machine
from perdure.demo.provider import Provider, Request
from perdure.engine.engine import Engine
from perdure.engine.records import JournalEntry
from perdure.errors import PerdureError

_TIMEOUT_SECONDS = 60
_ANSWERS = {
    "unavailable": "fails, the provider is unavailable",
    "declined": "declined",
    "booked": "booked as {}",
    "repeated": "the key is known, so {} is returned",
}


@dataclass(frozen=True, slots=True)
class Line:
    source: Literal["heading", "demo", "chart", "provider", "result"]
    text: str
    at: float = field(default_factory=time.time)


def _provider(folder: Path) -> Provider:
    # The reply to the flaky card is slow enough that the kill always lands between the charge and its record.
    return Provider(folder / "provider.db", lag=_TIMEOUT_SECONDS)


def shop(folder: Path = Path()) -> Engine:
    """The engine, for the demo and for its workers. The lease is short so that nobody waits long for the recovery."""
    return Engine(f"sqlite:///{folder / 'orders.db'}", [order_machine()], deps=_provider(folder), lease="1s")


def run_scenario(folder: Path) -> Generator[Line, None, None]:
    with shop(folder) as engine, ExitStack() as workers:
        harness = _Harness(folder, engine, workers)
        yield from _crash(harness, "order-1")
        yield from _deadline(harness, "order-2")


def _crash(harness: "_Harness", order: str) -> Iterator[Line]:
    engine = harness.engine
    yield Line("heading", "An order whose worker is killed in the middle of the payment")
    yield harness.start_worker()
    engine.start("order", order, {"order": order, "cents": 4200, "card": "flaky"})
    yield from harness.watch(order, until=lambda: bool(harness.provider.ledger(order)))
    yield harness.kill_worker()
    yield Line("demo", f"the card is charged, but the database still says {engine.get(order).state!r}")
    yield harness.start_worker()
    yield from harness.watch(order, until=lambda: engine.get(order).context["invoice"] is not None)
    for occasion in ("reports PACKED", "reports it again"):
        moment, receipt = time.time(), engine.send(order, "PACKED", event_id=f"packed-{order}")
        yield Line("demo", f"the warehouse {occasion}: {receipt.outcome}", moment)
        yield from harness.new_lines(order)
    yield from harness.finish(order, "shipped", ["charge"])


def _deadline(harness: "_Harness", order: str) -> Iterator[Line]:
    yield Line("heading", "An order that is not packed by its deadline")
    harness.engine.start("order", order, {"order": order, "cents": 1850, "ship_within": "1s"})
    yield from harness.finish(order, "refunded", ["charge", "refund"])


class _Harness:
    worker: "subprocess.Popen[bytes]"

    def __init__(self, folder: Path, engine: Engine, workers: ExitStack) -> None:
        self.folder = folder
        self.engine = engine
        self.workers = workers
        self.provider = _provider(folder)
        self.log = folder / "worker.log"
        self.versions_printed: dict[str, int] = {}
        self.requests_printed = 0

    def start_worker(self) -> Line:
        command = [sys.executable, "-m", "perdure", "worker", "--app", f"{__name__}:shop"]
        with self.log.open("ab") as log:
            self.worker = self.workers.enter_context(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))
        self.workers.callback(self.worker.kill)
        return Line("demo", f"started a worker, process {self.worker.pid}")

    def kill_worker(self) -> Line:
        self.worker.kill()
        return Line("demo", f"SIGKILL: process {self.worker.pid} ended with status {self.worker.wait()}")

    def watch(self, order: str, until: Callable[[], bool]) -> Iterator[Line]:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not until():
            yield from self.new_lines(order)
            if self.worker.poll() is not None or time.monotonic() > deadline:
                log = self.log.read_text(errors="replace")[-2000:]
                raise PerdureError(f"{order} is stuck in {self.engine.get(order).state!r}; the worker logged: {log}")
            time.sleep(0.03)
        yield from self.new_lines(order)

    def new_lines(self, order: str) -> list[Line]:
        # The journal is read first, so that a result is never printed before the request that led to it.
        entries = self.engine.history(order, after=self.versions_printed.get(order, 0))
        requests = self.provider.requests()[self.requests_printed :]
        self.requests_printed += len(requests)
        if entries:
            self.versions_printed[order] = entries[-1].version
        return sorted([*map(_transition, entries), *map(_request, requests)], key=lambda line: line.at)

    def finish(self, order: str, state: str, bookings: list[str]) -> Iterator[Line]:
        yield from self.watch(order, until=lambda: self.engine.get(order).status != "active")
        instance, ledger = self.engine.get(order), self.provider.ledger(order)
        kinds, asked = [each.kind for each in ledger], sum(each.order == order for each in self.provider.requests())
        if (instance.state, kinds) != (state, bookings):
            raise PerdureError(f"{order} ended in {instance.state!r} with {kinds}, not in {state!r} with {bookings}")
        booked = ", ".join(f"{kinds.count(each.kind)} {each.kind} of {_money(each.cents)}" for each in ledger)
        yield Line("result", f"{order} is {instance.state}: {asked} requests, {booked}")


def _money(cents: int) -> str:
    return f"${cents // 100}.{cents % 100:02}"


def _transition(entry: JournalEntry) -> Line:
    cause = entry.event["type"].removeprefix("xstate.").removesuffix(".order.fulfilling")
    state = entry.state.replace("fulfilling.", "").replace(",", " + ")
    return Line("chart", f"{cause:<18} -> {state}", entry.at / 1000)


def _request(request: Request) -> Line:
    answer = _ANSWERS[request.answer].format(request.reference)
    return Line("provider", f"{request.kind} {_money(request.cents)}, key ..{request.key[-8:]}: {answer}", request.at)
