import html
from datetime import UTC, datetime

import perdure
from perdure.web import create_app
from tests.inspector.test_pages import OWN, text
from tests.typed_order import ORDER, PAY, Order, order


def test_a_typed_chart_reads_as_it_was_written(tmp_path, serve):
    chart = perdure.Chart("unnamed", Order)
    inner = chart.state("outer").state("inner")
    inner.at(lambda context: datetime(2100, 1, 1, tzinfo=UTC), to=chart.final("late"))
    inner.entry.action(lambda context: None)
    with perdure.Engine(f"sqlite:///{tmp_path}/a.db", [order, chart]) as engine:
        engine.start(order, "o", ORDER), engine.start(chart, "u", ORDER)
        client = serve(create_app(engine))
        assert "[not event.is_insured]" in text(client.get("/ui/charts/order"))
        page = text(client.get("/ui/instances/u"))
        assert "deadline (outer.inner)" in page and "an action of outer.inner" in page
        assert ":outer" not in page

        form = client.get("/ui/instances/o/confirm/send?type=Pay", follow_redirects=True)
        assert 'name="field.amount" required' in form.text and '<option value=""card"">' in html.unescape(form.text)
        refused = client.post("/ui/instances/o/confirm/send", data={"type": "Pay", "key": "k"}, headers=OWN)
        assert "amount" in text(refused, 422)
        sent = {"type": "Pay", "key": "k", "payload": PAY.model_dump_json()}
        client.post("/ui/instances/o/confirm/send", data=sent, headers=OWN)
        engine.work(until_idle=True)
        assert "ship_by (order.packing)" in text(client.get("/ui/instances/o"))
