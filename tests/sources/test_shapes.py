"""Messages that are not in the envelope."""

import json
from dataclasses import replace

import boto3
import pydantic
import pytest

import perdure
from perdure import Message
from perdure.chart.records import ADDRESS
from perdure.sources.envelope import Decoder
from tests.sources.support import consuming, note, seen
from tests.waiting import until

FIELDS = {"instance_id": "job_id", "type": "type", "payload": "payload"}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
PRINTING = {
    "id": "printing",
    "states": {"queued": {}, "running": {}, "printed": {}},
    "transitions": [
        {
            "from": "queued",
            "event": "begin",
            "to": "running",
            "guards": ["is_known(job_id)"],
            "actions": ["tell(job_id, 0)"],
        },
        {"from": "running", "event": "end", "to": "printed", "actions": ["tell(job_id, pages)"]},
    ],
}


def test_flat_messages_drive_a_table_that_reads_their_id_even_when_swapped(kafka, database, clock):
    told = []
    functions = {"guards": {"is_known": lambda id: id == 7}, "actions": {"tell": lambda id, n: told.append((id, n))}}
    end = {"job_id": 7, "type": "end", "payload": {"pages": 3}, "at": "2030-01-01T00:00:02Z"}
    kafka.publish([end, {"job_id": 7, "type": "begin", "payload": {}, "at": "2030-01-01T00:00:01Z"}])
    with perdure.Engine(database, [perdure.load(PRINTING, **functions)], clock=clock, reorder_window="1s") as engine:
        with consuming(engine, kafka.newer_url, fields={**FIELDS, "timestamp": "at"}, start="printing"):
            until(lambda: kafka.committed() == 2)
        clock.advance("1s")
        engine.work(until_idle=True)
        assert (engine.get("7").state, told) == ("printed", [(7, 0), (7, 3)])


class Closed(pydantic.BaseModel, extra="forbid"):
    n: int = 0


@pytest.mark.parametrize("has_machines", [True, False])
@pytest.mark.parametrize("schemas", [{}, {"events": {"GO": "Closed"}}])
@pytest.mark.parametrize("reads", ["job_id", "'j'"])
def test_the_id_reaches_no_model_or_function(tmp_path, has_machines, schemas, reads):
    def fits(event: Closed):
        return True

    told, url = [], f"sqlite:///{tmp_path}/jobs.db"
    row = {"from": "a", "event": "GO", "to": "b", "guards": ["fits"], "actions": [f"tell({reads})"], "queued": True}
    rows = [row, {"from": "new", "event": "OPEN", "to": "a"}]
    machine = perdure.load(
        {"id": "job", "states": ["new", "a", "b"], "transitions": rows, "schemas": schemas},
        guards={"fits": fits},
        actions={"tell": lambda id, event: told.append((id, event))},
        models={"Closed": Closed},
    )
    bodies = [json.dumps({"job_id": "j", "type": type, "payload": {"n": 1}}) for type in ("GO", "OPEN")]
    with perdure.Engine(url, [machine]) as worker, perdure.Engine(url, [machine] * has_machines) as consumer:
        worker.start("job", "j")
        consumer.send_many(map(Decoder(None, FIELDS, None), bodies), queued=True)
        worker.work(until_idle=True)
        assert (told, worker.verify().problems) == ([("j", {"type": "GO", "n": 1})], {})
        assert (ADDRESS in list(worker.history("j"))[1].event) == (reads == "job_id")


def test_messages_come_through_sns_in_its_envelope_or_raw(moto, sqs, engine):
    sns = boto3.Session("dummy", "dummy", region_name="eu-west-1").client("sns", endpoint_url=moto)
    topic = sns.create_topic(Name="notes.fifo", Attributes={"FifoTopic": "true"})["TopicArn"]
    queue = sqs.client.get_queue_attributes(QueueUrl=sqs.queue, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    subscription = sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=queue)["SubscriptionArn"]

    def publish(n, **texts):
        attributes = {name: {"DataType": "String", "StringValue": text} for name, text in texts.items()}
        order = {"MessageGroupId": "a", "MessageDeduplicationId": str(n)}
        return sns.publish(TopicArn=topic, Message=json.dumps(note("a", n)), MessageAttributes=attributes, **order)

    first = publish(0)["MessageId"]
    publish(1, message_id="m-1")
    sns.set_subscription_attributes(
        SubscriptionArn=subscription, AttributeName="RawMessageDelivery", AttributeValue="true"
    )
    publish(2, message_id="m-2")
    with consuming(engine, sqs.url, start="notes"):
        until(lambda: 2 in seen(engine, "a"))
    assert [each.event_id for each in engine.history("a", after=1)] == [f"sns:{first}", "m-1", "m-2"]


def test_a_hook_or_fields_that_read_the_envelope_of_sns_are_still_given_it():
    attributes = {"job": {"Type": "String", "Value": "outer"}, "traceparent": {"Type": "String", "Value": TRACE}}
    envelope = {"Type": "Notification", "TopicArn": "t", "MessageId": "1", "MessageAttributes": attributes}
    body = json.dumps({**envelope, "Subject": "GO", "Message": '{"job_id": "inner", "type": "GO"}'})
    inner = Message("inner", {"type": "GO", ADDRESS: {"job_id": "inner"}}, "sns:1")
    assert Decoder(None, FIELDS, None)(body) == replace(inner, traceparent=TRACE)
    own = {"instance_id": "MessageAttributes.job.Value", "type": "Subject"}
    assert Decoder(None, own, None)(body) == Message("outer", {"type": "GO"})
    assert Decoder(lambda data: Message(data["TopicArn"], "GO"), None, None)(body).instance_id == "t"
    with pytest.raises(perdure.DataError, match="not JSON"):
        Decoder(None, None, None)(json.dumps({**envelope, "Message": "hello"}))
