"""Each broker as a queue that a test can publish to: RabbitMQ itself, librdkafka's mock cluster, and moto."""

import os
import secrets
import time
from contextlib import closing
from types import SimpleNamespace

import boto3
import confluent_kafka
import pytest
from moto.server import ThreadedMotoServer
from moto.sqs.models import Queue, SQSBackend

from tests.rabbitmq import encoded, rabbitmq  # noqa: F401
from tests.servers import free_port
from tests.sources.kafka_cluster import mock_cluster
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
    def publish(bodies, headers=None, group=None):
        for body in bodies:
            producer.produce("events", None if body is None else encoded(body), partition=0, headers=headers)
        assert producer.flush(10) == 0

    def committed():
        return observer.committed([confluent_kafka.TopicPartition("events", 0)], timeout=10)[0].offset

    with mock_cluster() as cluster:
        cluster.delay_first_rebalance(10)
        servers = {"bootstrap.servers": cluster.address}
        producer = confluent_kafka.Producer({**servers, "message.max.bytes": 10_000_000})
        (node,) = producer.list_topics("events", timeout=10).brokers.values()
        # The mock cluster sits out the whole wait of an empty fetch, and nearly a session's over a later rebalance.
        url = f"kafka://{cluster.address}/events?fetch.wait.max.ms=50"
        with closing(confluent_kafka.Consumer({**servers, "group.id": "perdure"})) as observer:
            yield SimpleNamespace(
                url=f"{url}&session.timeout.ms=4000&heartbeat.interval.ms=200",
                newer_url=f"{url}&group.protocol=consumer",
                address=(node.host, node.port),
                cluster=cluster,
                publish=publish,
                committed=committed,
            )
        producer = None  # Freeing it closes its connections.


@pytest.fixture(scope="session")
def moto():
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        # Its own wait returns at once while a locked group has messages, and so a long poll would spin.
        patch.setattr(Queue, "wait_for_messages", lambda queue, timeout: time.sleep(0.02))
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        yield f"http://127.0.0.1:{port}"
        server.stop()


@pytest.fixture
def sqs(moto):
    """An empty long poll ends after a tenth of its time, unless a test sets `poll_share` to 1."""

    def receive(backend, name, count, seconds, *more, real=SQSBackend.receive_message):
        return real(backend, name, count, seconds * sqs.poll_share, *more)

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
    sqs = SimpleNamespace(url=url, publish=publish, client=client, queue=queue, poll_share=0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SQSBackend, "receive_message", receive)
        yield sqs


@pytest.fixture(params=[pytest.param("amqp", marks=pytest.mark.xdist_group("rabbitmq")), "kafka", "sqs"])
def broker(request):
    return request.getfixturevalue(request.param)
