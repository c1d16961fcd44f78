"""An application's logging, tracing and hooks change no commit's outcome and drop no work."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

import perdure
from perdure import Message
from perdure.engine import telemetry
from tests.engine.charts import Flaky, Gate, counter, job
from tests.waiting import until, working

ERRORS = [RuntimeError, SystemExit, KeyboardInterrupt, asyncio.CancelledError]


@pytest.fixture
def on_log():
    """Has a function called with each record, as a handler or as a filter."""
    logger, handler, filters = logging.getLogger("perdure"), logging.Handler(), []

    def install(function, kind="handler"):
        if kind == "handler":
            handler.emit = function
            logger.addHandler(handler)
        else:
            filters.append(lambda record: function(record) or True)
            logger.addFilter(filters[-1])

    yield install
    logger.removeHandler(handler)
    for each in filters:
        logger.removeFilter(each)


def raising(error):
    def function(*arguments, **options):
        function.calls += 1
        raise error

    function.calls = 0
    return function


def assert_work_is_done_once(engines, **options):
    """Its commits log, and one of those also claims work. It avoids the main thread, which a signal may interrupt."""
    action, work = Flaky(0), Flaky(1)
    with (
        working(engines(counter(["note"], note=action), job(work), **options)) as engine,
        ThreadPoolExecutor(1) as pool,
    ):
        messages = [Message("c", type, start="counter") for type in ("UNKNOWN", "ADD", "CLOSE")]
        receipts = pool.submit(engine.send_many, messages).result(15)
        pool.submit(engine.start, "job", "j").result(15)
        assert [each.outcome for each in receipts] == ["ignored", "applied", "applied"]
        assert (engine.result("c", 15), engine.result("j", 15)) == (1, "ok")
    assert (len(action.attempts), len(work.attempts)) == (1, 2)


@pytest.mark.parametrize(("kind", "error"), [("filter", RuntimeError), *(("handler", each) for each in ERRORS)])
def test_logging_that_raises(engines, on_log, kind, error):
    on_log(function := raising(error), kind)
    assert_work_is_done_once(engines)
    assert function.calls == 2


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_a_signal_that_comes_while_the_main_thread_logs_is_not_swallowed(engines, on_log, error):
    on_log(raising(error))
    engine = engines(counter())
    with pytest.raises(error):
        engine.send("c", "UNKNOWN", start="counter")
    assert engine.send("c", "ADD").version == 3


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_redact_that_raises_withholds_the_context(engines, caplog, error):
    assert_work_is_done_once(engines, redact=raising(error))
    contexts = [each.context for each in caplog.records if hasattr(each, "context")]
    assert contexts == [f"<withheld, because redact raised {error.__name__}>"]


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("moment", ["on_start", "on_end"])
def test_a_span_processor_that_raises(engines, monkeypatch, moment, error):
    provider, processor = TracerProvider(), SpanProcessor()
    setattr(processor, moment, function := raising(error))
    provider.add_span_processor(processor)
    monkeypatch.setattr(telemetry, "_TRACER", provider.get_tracer("test"))
    assert_work_is_done_once(engines, telemetry=True)
    assert function.calls == 7


def test_a_log_handler_may_read_from_the_engine_and_is_refused_a_write(engines, on_log):
    seen = []

    def handle(record):
        seen.append(engine.get(record.instance_id).version)
        try:
            engine.send("c", "ADD")
        except perdure.UsageError as error:
            seen.append(str(error))

    engine = engines(counter())
    on_log(handle)
    assert engine.send("c", "UNKNOWN", start="counter").outcome == "ignored"
    assert (seen[0], "log handler cannot write" in seen[1], engine.get("c").version) == (2, True, 2)


@pytest.mark.parametrize("hook", ["handler", "redact"])
@pytest.mark.parametrize("cause", ["send", "queued event", "attempt"])
def test_a_hook_that_blocks_stops_no_work(engines, on_log, hook, cause):
    gate, is_blocked = Gate(), threading.Event()

    def block(record):
        is_blocked.set()
        gate.wait()

    def send():
        if cause == "attempt":
            engine.start("job", "flaky")
        else:
            engines(*machines).start("counter", "c")
            (engine if cause == "send" else engines()).send_many([("c", "ADD")], queued=cause != "send")

    machines = [job(Flaky(1)), job(lambda: "ok", "quick"), counter(guard=raising(RuntimeError))]
    engine = engines(*machines, lease="1s", redact=block if hook == "redact" else None)
    if hook == "handler":
        on_log(block)
    with working(engine), ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(send)
            until(is_blocked.is_set)
            engine.start("quick", "here"), engines(*machines).start("quick", "elsewhere")
            assert [engine.result(id, 15) for id in ("here", "elsewhere")] == ["ok"] * 2
            assert cause != "attempt" or engine.result("flaky", 15) == "ok"
        finally:
            gate.opened.set()


def test_a_redact_that_is_cancelled_withholds_the_context(engines, caplog):
    assert_work_is_done_once(engines, redact=raising(asyncio.CancelledError))
    contexts = [each.context for each in caplog.records if hasattr(each, "context")]
    assert contexts == ["<withheld, because redact raised CancelledError>"]
