"""Messages that are not in the envelope."""

import json
from dataclasses import replace

import boto3
import pydantic
import pytest

import perdure
from perdure import Message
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


def test_the_id_yields_to_the_payload_and_to_a_model_that_forbids_it():
    class Closed(pydantic.BaseModel, extra="forbid"):
        type: str

    machine = perdure.load(
        {"initial": "a", "states": {"a": {}}, "schemas": {"events": {"CLOSED": "Closed"}}}, models={"Closed": Closed}
    )
    decode = Decoder(None, FIELDS, None, machines=[machine])
    assert decode('{"job_id": "j", "type": "CLOSED"}').event == {"type": "CLOSED"}
    assert decode('{"job_id": "j", "type": "GO"}').event == {"type": "GO", "job_id": "j"}
    assert decode('{"job_id": "j", "type": "GO", "payload": {"job_id": 1}}').event == {"type": "GO", "job_id": 1}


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
    inner = Message("inner", {"type": "GO", "job_id": "inner"}, "sns:1")
    assert Decoder(None, FIELDS, None)(body) == replace(inner, traceparent=TRACE)
    own = {"instance_id": "MessageAttributes.job.Value", "type": "Subject"}
    assert Decoder(None, own, None)(body) == Message("outer", {"type": "GO"})
    assert Decoder(lambda data: Message(data["TopicArn"], "GO"), None, None)(body).instance_id == "t"
    with pytest.raises(perdure.DataError, match="not JSON"):
        Decoder(None, None, None)(json.dumps({**envelope, "Message": "hello"}))
