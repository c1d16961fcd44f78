"""Each broker as a queue that a test can publish to: RabbitMQ itself, librdkafka's mock cluster, and moto."""

import os
import secrets
from contextlib import closing
from types import SimpleNamespace

import boto3
import confluent_kafka
import pytest
from moto.server import ThreadedMotoServer

from tests.rabbitmq import encoded, rabbitmq  # noqa: F401
from tests.servers import free_port
from tests.sources.support import engine_at


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/perdure.db"


@pytest.fixture
def engine(database):
    with engine_at(database) as engine:
        yield engine


@pytest.fixture
def amqp(request):
    server, name = request.getfixturevalue("rabbitmq"), secrets.token_hex(4)

    def publish(bodies, headers=None, group=None):
        server.publish(name, bodies, headers)

    return SimpleNamespace(url=server.url(name), name=name, publish=publish)


@pytest.fixture
def kafka():
    producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "message.max.bytes": 10_000_000})
    (node,) = producer.list_topics("events", timeout=10).brokers.values()

    def publish(bodies, headers=None, group=None):
        for body in bodies:
            producer.produce("events", None if body is None else encoded(body), partition=0, headers=headers)
        assert producer.flush(10) == 0

    # The mock cluster takes nearly a session's time-out over a rebalance, and 3 seconds over the first.
    quick = "session.timeout.ms=4000&heartbeat.interval.ms=200"
    address = f"{node.host}:{node.port}"
    with closing(confluent_kafka.Consumer({"bootstrap.servers": address, "group.id": "perdure"})) as observer:

        def committed():
            return observer.committed([confluent_kafka.TopicPartition("events", 0)], timeout=10)[0].offset

        yield SimpleNamespace(
            url=f"kafka://{address}/events?{quick}",
            # With this protocol the mock cluster takes a consumer on at once.
            newer_url=f"kafka://{address}/events?group.protocol=consumer",
            address=(node.host, node.port),
            publish=publish,
            committed=committed,
        )


@pytest.fixture(scope="session")
def moto():
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        yield f"http://127.0.0.1:{port}"
        server.stop()


@pytest.fixture
def sqs(moto):
    client = boto3.Session("dummy", "dummy", region_name="eu-west-1").client("sqs", endpoint_url=moto)
    name = f"{secrets.token_hex(4)}.fifo"
    queue = client.create_queue(QueueName=name, Attributes={"FifoQueue": "true"})["QueueUrl"]

    def publish(bodies, headers=None, group="all"):
        attributes = {key: {"DataType": "String", "StringValue": text} for key, text in (headers or {}).items()}
        for body in bodies:
            client.send_message(
                QueueUrl=queue,
                MessageBody=encoded(body).decode(),
                MessageAttributes=attributes,
                MessageGroupId=group,
                MessageDeduplicationId=secrets.token_hex(8),
            )

    url = f"sqs://dummy:dummy@eu-west-1/{name}?endpoint={moto}&visibility=2"
    return SimpleNamespace(url=url, publish=publish, client=client, queue=queue)


@pytest.fixture(params=[pytest.param("amqp", marks=pytest.mark.xdist_group("rabbitmq")), "kafka", "sqs"])
def broker(request):
    return request.getfixturevalue(request.param)
