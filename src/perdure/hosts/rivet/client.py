"""Starting instances on Rivet, sending to them and reading them, through its gateway."""

import json
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from perdure.chart.data import brief, check, dumps
from perdure.chart.durations import Duration, patience
from perdure.chart.records import AnyEvent
from perdure.core.arguments import checks_arguments
from perdure.core.calling import as_failure
from perdure.core.events import outside_event
from perdure.core.machine import Machine
from perdure.core.operations import name_of
from perdure.core.snapshot import STOP, Snapshot
from perdure.durable.ids import digest
from perdure.durable.loop import output_of
from perdure.errors import (
    DurableExecutionCancelledError,
    InstanceNotFoundError,
    PerdureError,
    ResultTimeoutError,
    UnsupportedOperationError,
    UsageError,
)
from perdure.hosts.rivet.app import checked_token
from perdure.hosts.rivet.state import LIMITS, SavedRun, read_state
from perdure.hosts.turns.wire import Saved, checked_id, key_of, message_text

REQUEST_SECONDS = 60
PAGE_SIZE = 50


class RivetError(PerdureError):
    """Rivet could not be reached, or refused. A call that was under way may still have taken effect."""


class Client:
    """Starts instances on Rivet, sends events to them and reads them. Its calls block.

    Args:
        url: The address of Rivet's gateway.
        machines: The machines whose instances this client starts or reads.
        token: The token that the actor was given.
        scope: A name for a group of instances. Instances in different scopes know nothing of each other.
        namespace: Rivet's namespace.
        pool: The Rivet runner pool in which new actors start.
        rivet_token: Rivet's own token.

    Raises:
        UsageError: The address, scope or token is malformed.

    Example:
        ```python
        client = rivet.Client("http://127.0.0.1:6420", [machine], token=token)
        client.start("order", "o-1", {"cents": 500})
        client.send("o-1", "PAY", event_id="click-1")
        print(client.result("o-1", timeout="1m"))
        ```
    """

    @checks_arguments
    def __init__(
        self,
        url: str,
        machines: Iterable[Machine],
        *,
        token: str,
        scope: str = "default",
        namespace: str = "default",
        pool: str = "default",
        rivet_token: str = "default",
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError("the address of Rivet must start with http:// or https://")
        if not re.fullmatch(r"[\w-]{1,40}", scope, re.ASCII):
            raise UsageError("a scope has 1 to 40 ASCII letters, digits, hyphens and underscores")
        self._url, self._scope, self._pool = url.rstrip("/"), scope, pool
        self._machines = {each.id: each for machine in machines for each in machine.family()}
        self._namespace, self._rivet_token = namespace, rivet_token
        self._credentials = json.dumps({"token": checked_token(token)})

    def start(self, chart: str | Machine, id: str, input: Any = None) -> None:
        """Start an instance, and return once Rivet has stored the start.

        Args:
            chart: One of this client's machines, or its id.
            id: The new instance's id. An id that is started again keeps its first run.
            input: The chart's input, as JSON data.

        Raises:
            UsageError: The chart is not among this client's machines.
            DataError: The id or the input is invalid, or too large.
            RivetError: Rivet could not be reached, or refused.
        """
        machine = self._machine(chart.id if isinstance(chart, Machine) else name_of(chart, "a chart's id"))
        machine.accept_input(input)
        fields = {"id": checked_id(id, "an id"), "chart": machine.id, "execution": uuid.uuid4().hex}
        self._deliver(id, {"start": fields, "input": check(input, "input")}, "the input", None)

    def send(self, id: str, event: AnyEvent, event_id: str | None = None) -> None:
        """Send an event, and return once it is in the instance's inbox.

        Args:
            id: The instance's id.
            event: The event, or only its type.
            event_id: Of the events with one `event_id`, only the first is applied.

        Raises:
            InstanceNotFoundError: No instance has this id.
            UsageError: The instance has ended.
            DataError: The event is invalid, or too large.
            RivetError: Rivet could not be reached or refused, or the inbox is full.
        """
        if self._deliver(id, {"event": outside_event(event)}, "the event", event_id) == "ended":
            raise UsageError(f"instance {id!r} has ended, so it takes no more events")

    def cancel(self, id: str) -> None:
        """Stop an instance after the events already in its inbox. One that has ended stays as it is.

        Args:
            id: The instance's id.

        Raises:
            InstanceNotFoundError: No instance has this id.
            RivetError: Rivet could not be reached, or refused.
        """
        self._deliver(id, {"event": {"type": STOP}}, "the event", None)

    def snapshot(self, id: str, timeout: Duration | None = "1m") -> Snapshot:
        """Read an instance's state and context.

        Args:
            id: The instance's id.
            timeout: How long to wait for the first snapshot, just after a start. A number is seconds.

        Returns:
            The latest saved snapshot.

        Raises:
            InstanceNotFoundError: No instance has this id.
            Failure: The instance failed before its first snapshot.
            ResultTimeoutError: There is no snapshot yet.
            UnsupportedOperationError: A workflow function runs the instance, so no snapshot is saved.
            RivetError: Rivet could not be reached, or refused.
        """
        state = self._wait(
            id, timeout, lambda state, ended: ended or bool(state.snapshot) or isinstance(state, SavedRun)
        )
        if isinstance(state, SavedRun):
            raise UnsupportedOperationError(f"instance {id!r} is run by a workflow function, which saves no snapshot")
        if state.snapshot is None:
            raise as_failure(state.failure or {})
        return self._machine(state.chart).restore(state.snapshot)

    def result(self, id: str, timeout: Duration | None = None) -> Any:
        """Wait until an instance has ended and its last effect has run.

        Args:
            id: The instance's id.
            timeout: How long to wait. A number is seconds, and `None` is without end.

        Returns:
            The chart's output.

        Raises:
            InstanceNotFoundError: No instance has this id.
            Failure: The instance failed.
            InstanceCancelledError: The instance was stopped.
            ResultTimeoutError: It did not end in time.
            RivetError: Rivet could not be reached, or refused.
        """
        state = self._wait(id, timeout, lambda state, ended: ended)
        if isinstance(state, SavedRun) and (ending := state.ending):
            if ending.status == "done":
                return ending.output
            raise (
                as_failure(ending.error)
                if ending.error
                else DurableExecutionCancelledError("the execution was stopped")
            )
        if state.failure or state.snapshot is None:
            raise as_failure(state.failure or {})
        return output_of(self._machine(state.chart).restore(state.snapshot))

    def dead_letters(self, id: str) -> list[dict[str, Any]]:
        """Read the latest events that an instance could not apply.

        Args:
            id: The instance's id.

        Returns:
            Up to 20 entries, oldest first, each with its `event` and `error`.

        Raises:
            InstanceNotFoundError: No instance has this id.
            RivetError: Rivet could not be reached, or refused.
        """
        return self._wait(id, "1m", lambda state, ended: True).dead_letters

    def wake_all(self) -> None:
        """Make one request to every instance in the scope.

        After a crash, Rivet leaves the actors that were awake alone until a request reaches them. Node wakes them when
        it starts, so this is for a crash that no start of Node follows.

        Raises:
            RivetError: Rivet could not be reached, or refused.
        """
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda key: self._act(key, "read", [], creates=False), self._keys()))

    def _machine(self, chart: str) -> Machine:
        if chart not in self._machines:
            raise UsageError(f"the chart {brief(chart)} is not among this client's machines")
        return self._machines[chart]

    def _wait(self, id: str, timeout: Duration | None, is_ready: Callable[[Saved, bool], bool]) -> Saved:
        deadline, pause = time.monotonic() + patience(timeout), 0.01
        while True:
            found = self._call(id, "read", [], creates=False)
            if not found["begun"]:
                raise _not_found(id)
            if found["text"] and is_ready(state := read_state(found["text"]), found["ended"]):
                return state
            if time.monotonic() >= deadline:
                raise ResultTimeoutError(f"instance {id!r} did not get that far in time")
            time.sleep(pause)
            pause = min(pause * 1.2, 1)

    def _deliver(self, id: str, body: dict[str, Any], name: str, event_id: str | None) -> Any:
        message_id = uuid.uuid4().hex if event_id is None else f"event:{digest(checked_id(event_id, 'an event_id'))}"
        message, creates = {"id": message_id, "text": message_text(body, name, LIMITS)}, "start" in body
        outcome = self._call(id, "deliver", ["inbox", message, creates], creates)
        if outcome == "missing":
            raise _not_found(id)
        if outcome == "full":
            raise RivetError(f"the inbox of instance {id!r} is full, so {name} was not stored; send it again later")
        return outcome

    def _call(self, id: str, action: str, args: list[Any], creates: bool) -> Any:
        answer = self._act(key_of(checked_id(id, "an id")), action, args, creates)
        if answer is None:
            raise _not_found(id)
        return answer["output"]

    def _act(self, key: str, action: str, args: list[Any], creates: bool) -> Any:
        query = {"rvt-namespace": self._namespace, "rvt-token": self._rivet_token, "rvt-key": f"{self._scope},{key}"}
        query |= {"rvt-method": "getOrCreate", "rvt-runner": self._pool} if creates else {"rvt-method": "get"}
        url = f"{self._url}/gateway/perdure/action/{action}?{urlencode(query)}"
        headers = {"content-type": "application/json", "x-rivet-encoding": "json"}
        request = Request(url, dumps({"args": args}).encode(), headers)
        request.add_unredirected_header("x-rivet-conn-params", self._credentials)
        return self._fetch(request)

    def _keys(self) -> Iterator[str]:
        query = {"namespace": self._namespace, "name": "perdure", "limit": str(PAGE_SIZE)}
        while True:
            request = Request(f"{self._url}/actors?{urlencode(query)}")
            request.add_unredirected_header("authorization", f"Bearer {self._rivet_token}")
            page = self._fetch(request)
            keys = (each["key"].partition("/") for each in page["actors"])
            yield from (key for scope, _, key in keys if scope == self._scope)
            if not (page["actors"] and page["pagination"].get("cursor")):
                return
            query["cursor"] = page["pagination"]["cursor"]

    def _fetch(self, request: Request) -> Any:
        """The answer, or `None` if there is no such actor."""
        try:
            with urlopen(request, timeout=REQUEST_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                reason = error.read(1000).decode(errors="replace")
            if error.code == 404 and '"actor"' in reason and '"not_found"' in reason:
                return None
            raise RivetError(f"Rivet answered {error.code}: {reason}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise RivetError(f"Rivet at {self._url} gave no answer: {error}") from None


def _not_found(id: str) -> InstanceNotFoundError:
    return InstanceNotFoundError(f"no instance has the id {id!r}")
