"""Amazon SQS. To acknowledge is to delete."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from perdure.errors import UsageError, extra
from perdure.sources.address import Address
from perdure.sources.broker import IDLE, TIMEOUT, Broker, Delivery

with extra("sqs"):
    import boto3
    from botocore.config import Config

# What SQS allows: messages in one call, seconds out of sight, and the form of a group's or a duplicate's id.
_BATCH = 10
_LONGEST_VISIBILITY = 12 * 3600
_TOKEN = re.compile("[!-~]{1,128}")
# In seconds. SQS allows 20, but a stop has to wait for it.
_LONG_POLL = 2
# In seconds: the shortest long poll, for when held messages wait for their next try.
_SHORT_POLL = 1


@dataclass(slots=True)
class _Receipt:
    handle: str
    hidden_at: float


class SQS(Broker):
    _client: Any = None

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        address.expect("sqs://region/queue or sqs://region/account/queue", ("endpoint", "cafile", "visibility"), 2)
        if not re.fullmatch("[a-z0-9-]+", address.host):
            raise UsageError("an SQS URL names a region, as in sqs://eu-west-1/queue; give a host in ?endpoint=")
        self._visibility = address.number("visibility", 120, _LONGEST_VISIBILITY)
        self._is_fifo = address.path[-1].endswith(".fifo")
        # By the id that SQS gave the message.
        self._outstanding: dict[str, _Receipt] = {}
        self._has_received = False

    def open_to_receive(self) -> None:
        address, self._has_received = self.address, False
        session = boto3.Session(address.user or None, address.password or None, region_name=address.host)
        config = Config(connect_timeout=5, read_timeout=TIMEOUT, retries={"mode": "standard"}, max_pool_connections=100)
        self._client = session.client(
            "sqs", endpoint_url=address.options.get("endpoint"), verify=address.options.get("cafile"), config=config
        )
        *account, name = address.path
        owner = {"QueueOwnerAWSAccountId": account[0]} if account else {}
        self._queue = self._client.get_queue_url(QueueName=name, **owner)["QueueUrl"]

    def receive(self, most: int) -> list[Delivery]:
        if not most:
            time.sleep(IDLE)
            return []
        asked_at, batch = time.monotonic(), []
        # The first call does not wait, so that it shows at once whether this consumer may receive.
        wait = (_SHORT_POLL if self._outstanding else _LONG_POLL) if self._has_received else 0
        self._has_received = True
        answer = self._client.receive_message(
            QueueUrl=self._queue,
            MaxNumberOfMessages=min(most, _BATCH),
            WaitTimeSeconds=wait,
            VisibilityTimeout=self._visibility,
            MessageAttributeNames=["message_id", "traceparent"],
        )
        for message in answer.get("Messages", ()):
            # One that was renewed too late comes again. It keeps its place, and only its newest receipt is valid.
            if message["MessageId"] not in self._outstanding:
                batch.append(_delivery(message))
            self._outstanding[message["MessageId"]] = _Receipt(message["ReceiptHandle"], asked_at)
        return batch

    def is_outstanding(self, delivery: Delivery) -> bool:
        return delivery.handle in self._outstanding

    def _for_each(self, call: Callable[..., Any], receipts: Sequence[_Receipt], **options: int) -> None:
        entries = [{"Id": str(index), "ReceiptHandle": each.handle, **options} for index, each in enumerate(receipts)]
        failed = []
        for start in range(0, len(entries), _BATCH):
            failed += call(QueueUrl=self._queue, Entries=entries[start : start + _BATCH]).get("Failed", ())
        if failed:
            raise ConnectionError(f"SQS refused {len(failed)} of {len(receipts)} receipts: {failed[0]['Code']}")

    def _hide(self, receipts: Sequence[_Receipt], seconds: int) -> None:
        self._for_each(self._client.change_message_visibility_batch, receipts, VisibilityTimeout=seconds)

    def hold(self) -> None:
        now = time.monotonic()
        due = [each for each in self._outstanding.values() if now - each.hidden_at > self._visibility / 4]
        self._hide(due, self._visibility)
        for each in due:
            each.hidden_at = now

    def acknowledge(self, batch: Sequence[Delivery]) -> None:
        self._for_each(self._client.delete_message_batch, [self._outstanding.pop(each.handle) for each in batch])

    def open_to_publish(self) -> None:
        self.open_to_receive()

    def publish(self, body: bytes, id: str, key: str, headers: Mapping[str, str]) -> None:
        texts = {**headers, "message_id": id}
        attributes = {name: {"DataType": "String", "StringValue": text} for name, text in texts.items()}
        order = {"MessageGroupId": _token(key), "MessageDeduplicationId": _token(id)} if self._is_fifo else {}
        self._client.send_message(
            QueueUrl=self._queue, MessageBody=body.decode(), MessageAttributes=attributes, **order
        )

    def close(self) -> None:
        receipts, self._outstanding = list(self._outstanding.values()), {}
        if self._client is not None:
            with closing(self._client):
                self._hide(receipts, 0)


def _delivery(message: dict[str, Any]) -> Delivery:
    texts = {name: each.get("StringValue") for name, each in message.get("MessageAttributes", {}).items()}
    id = texts.get("message_id") or f"sqs:{message['MessageId']}"
    return Delivery(message["Body"].encode(errors="surrogatepass"), id, texts.get("traceparent"), message["MessageId"])


def _token(text: str) -> str:
    return text if _TOKEN.fullmatch(text) else sha256(text.encode()).hexdigest()
