"""The steps of one run: their ids, their number, and retries.

Inngest has one number of retries for a whole function, and forgets a failure's data. So an attempt is a step that
succeeds with its outcome, and the chart's policy decides whether another follows. Inngest's own retries are left
for what records no outcome, such as a crash.
"""

import json
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import inngest

from perdure.chart.data import dumps, loads
from perdure.chart.retry import Retry
from perdure.core.calling import failure_data, is_retryable
from perdure.durable.attempts import AttemptOutcome, Failures
from perdure.errors import DataError, UnsupportedOperationError, UsageError
from perdure.logs import logger

# Inngest ends a run at 1,000. The rest is left for the steps of the function around the chart.
MAX_STEPS = 950
MAX_OUTPUT_BYTES = 4_000_000

# What a step stores.
Record = dict[str, Any]


def failed(id: str, error: BaseException, may_retry: bool = True) -> AttemptOutcome:
    """Log what a step's function raised, and give it as the attempt's outcome."""
    if not isinstance(error, Exception):
        raise error  # The SDK steers a run with such exceptions.
    failure = failure_data(error)
    logger.warning("Step %s failed: %r", id, f"{failure['type']}: {failure['message']}")
    is_final = isinstance(error, inngest.NonRetriableError) or not is_retryable(error)
    return AttemptOutcome.of_error(error, may_retry and not is_final)


def _encode(outcome: AttemptOutcome) -> Record:
    if outcome.fault is None:
        return dict(outcome.output)
    return {"unfit": outcome.fault.error["message"]} if outcome.kind == "unfit" else {"error": outcome.fault.error}


class Steps:
    def __init__(self, step: inngest.Step, retry: Retry) -> None:
        self.step = step
        self.retry = retry
        self._uses: Counter[str] = Counter()
        self._count = 0

    def require(self, count: int) -> None:
        if self._count + count > MAX_STEPS:
            raise UnsupportedOperationError(
                f"this run needs more than {MAX_STEPS} steps, and Inngest ends one at 1,000; "
                "split the chart into shorter runs, or use another host"
            )

    def claim(self, id: str) -> str:
        """Count a step. The SDK would name a repeat `id:1`, which can be another step's id, so ours is `id/2`."""
        self.require(1)
        self._count += 1
        self._uses[id] += 1
        return id if self._uses[id] == 1 else f"{id}/{self._uses[id]}"

    async def attempts(
        self,
        id: str,
        work: str,
        overrides: Mapping[str, Any] | None,
        attempt: Callable[[int], Awaitable[AttemptOutcome]],
    ) -> Record:
        """Make attempts, each as a step, and give the record of the last. That has an `error` if it failed.

        `work` names what is done, so that a replay notices if that has changed. `overrides` is the chart's `retry`.
        `attempt` takes the attempt's number, and if it succeeds its output is the fields to record.
        """

        async def record(number: int) -> str:
            outcome = await attempt(number)
            fields = {"work": work, **_encode(outcome)}
            # The decision is recorded too, so that a deploy with another policy cannot change the past.
            past, now = Failures(failures=number - 1 - postponements, postponements=postponements), time.time_ns()
            if outcome.kind == "failed":
                pause = past.add_failure(outcome, self.retry, overrides, random.random, now // 1_000_000)
                fields |= {} if pause is None else {"pause": pause}
                fields |= {"postponements": past.postponements} if past.postponements else {}
            text = dumps(fields)
            if len(json.dumps(text)) > MAX_OUTPUT_BYTES:
                return dumps({"work": work, "unfit": "the result is larger than the 4 MB that Inngest stores"})
            return text

        number, postponements = 1, 0
        while True:
            outcome: Record = loads(await self.step.run(self.claim(id), record, number))
            if outcome["work"] != work:
                raise UsageError(
                    f"step {id} was {outcome['work']} and is now {work}, so the chart changed during this run; "
                    "deploy a changed chart as a new function"
                )
            if "unfit" in outcome:
                raise DataError(f"step {id}, {work}: {outcome['unfit']}")
            if "pause" not in outcome:
                return outcome
            if outcome["pause"]:
                await self.step.sleep(self.claim(f"{id}/pause"), outcome["pause"])
            number, postponements = number + 1, outcome.get("postponements", 0)
