import uuid

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import REGISTRY

import perdure
from perdure.engine import telemetry
from tests.engine.charts import Flaky, job


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(telemetry, "_TRACER", provider.get_tracer("test"))
    return exporter.get_finished_spans


def test_spans_are_joined_from_the_sender_through_queues_children_and_results(engines, spans):
    async def mail():
        assert trace.get_current_span().name == "mail"

    states = {
        "idle": {"on": {"GO": "busy"}},
        "busy": {"invoke": {"src": "kid", "onDone": "end"}},
        "end": {"entry": "mail"},
    }
    machine = perdure.load(
        {"id": "m", "initial": "idle", "states": states}, actors={"kid": job(Flaky(1))}, actions={"mail": mail}
    )
    sender = engines(machine, telemetry=True)
    sender.start("m", "m")
    with telemetry._TRACER.start_as_current_span("request") as request:
        sender.enqueue("m", "GO")
    engines(machine, telemetry=True).work(until_idle=True)
    joined = [each for each in spans() if each.context.trace_id == request.context.trace_id]
    assert [(each.name, each.status.is_ok) for each in joined] == [
        ("perdure.send", True),
        ("request", True),
        ("work", False),
        ("work", True),
        ("mail", True),
    ]
    assert {each.parent.span_id for each in joined[2:]} == {joined[0].context.span_id}


def test_a_message_names_its_own_parent(engines, spans):
    engine = engines(job(lambda: None), telemetry=True)
    engine.send_many([perdure.Message("j", "PING", start="job", traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")])
    engine.work(until_idle=True)
    assert [each.context.trace_id for each in spans()] == [int("ab" * 16, 16)] * 2


def test_metrics_count_events_lag_lateness_retries_and_incidents(engines, clock):
    id = str(uuid.uuid4())
    chart = {"id": id, "initial": "a", "states": {"a": {"after": {"1s": "b"}}, "b": {"entry": "fail"}}}
    engine = engines(perdure.load(chart, actions={"fail": Flaky()}), clock=clock, telemetry=True)
    engine.start(id, "m")
    engine.enqueue("m", "UNKNOWN")
    clock.advance("3s")
    engine.work(until_idle=True)

    def value(name, **labels):
        return REGISTRY.get_sample_value(f"perdure_{name}", {"chart": id, **labels})

    assert (value("events_total", outcome="applied"), value("events_total", outcome="ignored")) == (2, 1)
    assert (value("event_lag_seconds_sum"), value("timer_lateness_seconds_sum")) == (3, 2)
    assert (value("retries_total"), value("incidents_total")) == (2, 1)


def test_the_counters_that_alerts_watch_begin_at_zero(tmp_path):
    chart = f"job-{uuid.uuid4().hex}"
    with perdure.Engine(f"sqlite:///{tmp_path}/perdure.db", [job(Flaky(), chart)], telemetry=True):
        for name in ("incidents", "dead_letters", "lost_leases", "retries"):
            assert REGISTRY.get_sample_value(f"perdure_{name}_total", {"chart": chart}) == 0
