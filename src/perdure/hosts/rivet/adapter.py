"""The two calls that the actor makes, apart from how they travel. Nothing of an instance stays here between them."""

import asyncio
import random
from collections.abc import Iterable, Mapping
from typing import Any

from perdure.chart.data import loads
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.definitions import refuse_unfit
from perdure.core.machine import Machine
from perdure.durable.rules import Policy
from perdure.errors import UsageError
from perdure.hosts.rivet.context import Workflow, take_turn
from perdure.hosts.rivet.state import LIMITS, SavedRun, read_state
from perdure.hosts.turns.state import Setting
from perdure.hosts.turns.turn import Turn
from perdure.hosts.turns.wire import Saved, decode, decode_job, encode_outcome


class Adapter:
    """Runs instances one step at a time, for a loop that stores their state. Get one from `create_adapter`."""

    def __init__(self, setting: Setting, workflows: Mapping[str, Workflow] | None = None) -> None:
        self._setting, self._workflows = setting, dict(workflows or {})

    async def turn(
        self, state: str | None, message: dict[str, Any] | None, now: int, missing: bool = False
    ) -> dict[str, Any]:
        """Take in a message, then make one transition or carry out one effect. Save the answer before the next turn.

        The caller's loop acts on these keys of the answer:

        - `state`: pass it to the next turn.
        - `queues`, `due`: wait for a message in those queues, and at `due` put the text `{}` in `results`. With no
          queues, take the next turn at `due`, or at once.
        - `jobs`: after saving, call `run` for each new one and put its `text` in `results`. Cancel those that are no
          longer listed.
        - `post`: before saving, deliver its `message` to the `queue` of the actor `key`, which takes each message `id`
          once. If there is no such actor, or `creates` meets another's, repeat the turn with `missing=True`.
        - `emit`: publish it.
        - `ended`: refuse further events.

        Args:
            state: The `state` of the last answer, or `None` for a new instance.
            message: A queued message's `text` and the time `at` which it was accepted, or `None`.
            now: The time, in milliseconds since 1970.
            missing: Repeats a turn whose `post` had no receiver, or was to start an instance whose id is in use.

        Returns:
            A dict, whose keys are listed above.

        Raises:
            UsageError: The first message is not a start, or the instance's chart or workflow is missing or changed.
            SnapshotError: The state does not fit the deployed chart, or was saved by a newer perdure.
        """
        body = loads(message["text"]) if message else {}
        if state is not None:
            saved = read_state(state)
        elif "start" in body and body["start"]["chart"] in self._workflows and "parent" not in body["start"]:
            saved = SavedRun(**body["start"], input=body["input"])
        elif "start" in body:
            saved = Saved.begin(body)
        else:
            raise UsageError("an instance's first message has to be its start")
        if isinstance(saved, SavedRun):
            if saved.chart not in self._workflows:
                raise UsageError(f"instance {saved.id!r} needs a function for {saved.chart!r} in workflows")
            return await take_turn(self._workflows[saved.chart], saved, body, message["at"] if message else 0, now)
        turn = Turn(decode(saved, self._setting), now, missing, asyncio.get_running_loop().time)
        if message:
            turn.take(body, message["at"])
        return await turn.proceed()

    async def run(self, state: str, job: str) -> dict[str, Any]:
        """Make one attempt at an invoked function. Cancel this call to stop the function.

        Args:
            state: The `state` of the answer that listed the job.
            job: One of that answer's `jobs`.

        Returns:
            The message for the queue `results`. Its `text` holds the function's output or its failure.

        Raises:
            UsageError: The instance's chart is not among the machines.
        """
        saved, token = Saved.read(state), job.partition(":")[0]
        task = decode_job(saved, token, self._setting.machine(saved.chart))
        outcome = await self._setting.attempt(saved.id, saved.execution, task)
        return {"text": encode_outcome(token, task.attempts, outcome, LIMITS)}


@checks_arguments
def create_adapter(
    machines: Iterable[Machine],
    *,
    deps: Any = None,
    retry: Retry | None = None,
    workflows: Mapping[str, Workflow] | None = None,
) -> Adapter:
    """Make an adapter for a loop or a transport of your own. `create_app` serves one to the actor in this package.

    Args:
        machines: The machines to run. Their children are included.
        deps: What functions get as their `deps` parameter.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`.
        workflows: By a chart's id, an async function of `(context, input)` that runs its new instances.

    Returns:
        An adapter that serves any number of instances.

    Raises:
        ChartError: A name in a chart has no function, or one that does not fit.
        UsageError: A workflow cannot be called.
    """
    if not all(map(callable, (workflows or {}).values())):
        raise UsageError("each of workflows must be an async function of (context, input)")
    return Adapter(Setting(refuse_unfit(machines), deps, Policy(retry or Retry(), random.random), LIMITS), workflows)
