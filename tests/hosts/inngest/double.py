"""Inngest's server side, which no package installs. It calls the real SDK's handler, and takes events on loopback."""

import asyncio
import json
import re
import threading
import time
import uuid
from dataclasses import dataclass, field
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastapi
import httpx
import inngest
import inngest.fast_api

MAX_STEPS, MAX_OUTPUT, MAX_EVENT, MAX_STATE, MAX_REQUEST = 1000, 4 << 20, 3 << 20, 32 << 20, 4 << 20
DAY = 86_400
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
OPERAND = r'"(?:[^"\\]|\\.)*"|[\w.]+'


def through_go(value):
    """The server's JSON: keys are sorted, and every number is a 64-bit float."""

    def number(text):
        return int(float(text)) if float(text).is_integer() and abs(float(text)) < 1e21 else float(text)

    return json.loads(json.dumps(value, sort_keys=True), parse_int=number, parse_float=number)


def evaluate(operand, scope):
    if operand.startswith('"'):
        return operand[1:-1]  # The server does not unescape text.
    for key in operand.split("."):
        scope = (scope or {}).get(key)
    return scope


def holds(expression, scope):
    """The part of CEL that the tests use: equalities joined by `&&`."""
    equality = rf"({OPERAND}) == ({OPERAND})"
    assert re.fullmatch(r"[()& ]*", re.sub(equality, "", expression)), f"the double cannot read {expression}"
    return all(evaluate(left, scope) == evaluate(right, scope) for left, right in re.findall(equality, expression))


def _resolve(future, result):
    if not future.done():
        future.set_result(result)


class ServerLimitError(Exception):
    pass


@dataclass
class Run:
    function: object
    event: dict
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    memos: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)
    wait: tuple | None = None
    status: str = "running"
    output: object = None
    error: dict | None = None
    size: int = 0
    slept: float = 0
    # Whether the run has begun. A cancellation that comes before that is lost.
    has_begun: bool = False
    sleep: object = None

    @property
    def at_rest(self):
        return self.wait is not None or self.status != "running"


class Server:
    def __init__(self):
        self.loop, self.lock, self.tasks = asyncio.new_event_loop(), threading.RLock(), []
        server = self

        class EventApi(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if len(body) > MAX_EVENT:
                    answer = {"ids": [], "status": 413, "error": "the event is too large"}
                else:
                    answer = {"ids": [server.receive(each) for each in json.loads(body)], "status": 200}
                self.answer(answer["status"], answer)

            def do_GET(self):
                """The SDK fetches the steps of a run that is too large for a request."""
                *_, id, part = self.path.split("/")
                run = next(run for run in server.runs if run.id == id)
                self.answer(200, [run.event] if part == "batch" else run.memos)

            def answer(self, status, answer):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *arguments):
                pass

        self.http = HTTPServer(("127.0.0.1", 0), EventApi)
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        self.client = inngest.Inngest(
            app_id="tests", is_production=False, api_base_url=self.url, event_api_base_url=self.url
        )
        self.threads = [
            threading.Thread(target=self.loop.run_forever, daemon=True),
            threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True),
        ]
        for thread in self.threads:
            thread.start()
        self.reset()

    def reset(self):
        async def drain():
            """The SDK's own tasks go too, or a step that is still executing could send into the next test."""
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

        self.functions = []
        asyncio.run_coroutine_threadsafe(drain(), self.loop).result(30)
        self.functions, self.runs, self.events, self.tasks, self.started = [], [], [], [], {}
        # The smallest plan allows 30 days.
        self.longest_run = float("inf")
        # Time passes `speed` times as fast as it really does, and `advance` makes it jump.
        self.speed, self.began, self.skipped, self.sleeps = 1, time.time(), 0, {}
        # The ids of steps whose next response is lost, as when the application dies after doing the work.
        self.crashes = []

    def close(self):
        self.reset()
        self.http.shutdown()
        self.loop.call_soon_threadsafe(self.loop.stop)
        for thread in self.threads:
            thread.join()
        self.http.server_close()
        self.loop.close()

    def serve(self, *functions, app=None):
        """Deploy. Runs under way go on with these functions."""
        if app is None:
            inngest.fast_api.serve(app := fastapi.FastAPI(), self.client, list(functions))
        self.transport = httpx.ASGITransport(app)
        self.functions = [function.get_config("http://127.0.0.1/api/inngest").main for function in functions]

    def now(self):
        return self.began + (time.time() - self.began) * self.speed + self.skipped

    def advance(self, seconds):
        async def jump():
            self.skipped += seconds
            for future, end in self.sleeps.items():
                self._wake_at(future, end)

        asyncio.run_coroutine_threadsafe(jump(), self.loop).result(30)

    def _wake_at(self, future, end):
        if (seconds := (end - self.now()) / self.speed) <= 0:
            _resolve(future, None)
        else:
            timer = self.loop.call_later(seconds, _resolve, future, None)
            future.add_done_callback(lambda _: timer.cancel())

    async def _sleep(self, run, future, seconds):
        if run.slept + seconds > self.longest_run:
            raise ServerLimitError("the run is too long")
        sleeps = self.sleeps
        sleeps[future] = end = self.now() + seconds
        self._wake_at(future, end)
        try:
            return await future
        finally:
            run.slept += min(seconds, self.now() - end + seconds)
            del sleeps[future]

    def receive(self, event):
        """An event starts functions, cancels runs, and ends the waits that are open now. Nothing keeps it for later."""
        event = through_go({**event, "id": event.get("id") or uuid.uuid4().hex})
        with self.lock:
            self.events.append(event)
            for run in [run for run in self.runs if run.status == "running"]:
                scope = {"event": run.event, "async": event}
                cancels = [each for each in run.function.cancel or () if each.event == event["name"]]
                if run.has_begun and any(holds(each.if_exp or "", scope) for each in cancels):
                    self.cancel(run)
                elif (
                    run.wait and run.wait[0]["name"] == event["name"] and holds(run.wait[0]["opts"]["if"] or "", scope)
                ):
                    self.end_wait(run, event)
            for function in self.functions:
                if self._starts(function, {"event": event}):
                    self.runs.append(run := Run(function, event))
                    self.tasks.append(asyncio.run_coroutine_threadsafe(self._drive(run), self.loop))
        return event["id"]

    def _starts(self, function, scope):
        event, only = scope["event"], function.singleton
        if not any(it.event == event["name"] and holds(it.expression or "", scope) for it in function.triggers):
            return False
        key = function.id, evaluate(function.idempotency, scope) if function.idempotency else event["id"]
        if self.now() - self.started.get(key, 0) < DAY:
            return False
        self.started[key] = self.now()
        others = [run for run in self.runs if only and run.function.id == function.id and run.status == "running"]
        return not any(evaluate(only.key, {"event": run.event}) == evaluate(only.key, scope) for run in others)

    def cancel(self, run):
        """A step that is executing goes on, and none follows it."""
        with self.lock:
            run.status = "cancelled"
            self.end_wait(run)
            if run.sleep:
                self.loop.call_soon_threadsafe(_resolve, run.sleep, None)
            self._notify(run, None)

    def _notify(self, run, error):
        name, data = f"inngest/function.{run.status}", {"function_id": run.function.id, "run_id": run.id}
        if any(trigger.event == name for function in self.functions for trigger in function.triggers):
            self.receive({"name": name, "data": {**data, **({"error": error} if error else {}), "event": run.event}})

    def end_wait(self, run, event=None):
        """Without an event, the wait times out."""
        with self.lock:
            if run.wait:
                (_, future), run.wait = run.wait, None
                self.loop.call_soon_threadsafe(_resolve, future, event)

    async def _drive(self, run):
        try:
            await asyncio.sleep(max(0, run.event.get("ts", 0) / 1000 - time.time()))
            run.has_begun = True
            await self._execute(run)
        except ServerLimitError as error:
            run.error = {"name": "ServerLimit", "message": str(error)}
        except Exception as error:
            run.error = {"name": "FaultOfTheDouble", "message": repr(error)}
        with self.lock:
            if run.status == "running":
                run.status = "failed" if run.error else "completed"
                if run.error:
                    self._notify(run, run.error)

    async def _execute(self, run):
        retries = run.function.steps["step"].retries
        attempt, attempts = 0, 1 + (retries.attempts if retries else 4)
        while run.status == "running":
            response = await self._call(run, attempt, attempts)
            if run.status != "running":
                return
            body = through_go(response.json())
            if response.status_code == 200:
                run.output = body
                return
            attempt += 1
            is_last = attempt == attempts or response.headers.get("x-inngest-no-retry") == "true"
            if response.status_code != 206:
                if is_last:
                    run.error = body
                    return
                continue
            [step] = body
            if step["displayName"] in self.crashes:
                self.crashes.remove(step["displayName"])
            elif len(run.memos) >= MAX_STEPS or len(response.content) > MAX_OUTPUT or run.size > MAX_STATE:
                raise ServerLimitError("too many steps, or too large an output or state")
            elif is_last or not step.get("error"):
                run.steps.append(step["displayName"])
                run.memos[step["id"]], attempt = await self._memo(run, step), 0
                run.size += len(json.dumps(run.memos[step["id"]]))

    async def _call(self, run, attempt, attempts):
        context = {"attempt": attempt, "max_attempts": attempts, "run_id": run.id, "stack": {"stack": list(run.memos)}}
        context["disable_immediate_execution"] = False
        body = {"ctx": context, "event": run.event, "events": [run.event], "steps": run.memos, "use_api": False}
        if run.size > MAX_REQUEST:
            body.update(events=[], steps={}, use_api=True)
        request = httpx.Request("POST", run.function.steps["step"].runtime.url, json=body)
        response = await self.transport.handle_async_request(request)
        await response.aread()
        return response

    async def _memo(self, run, step):
        match step["op"]:
            case "StepRun":
                return {"data": step.get("data")}
            case "StepError" | "StepFailed":
                return {"error": {key: step["error"][key] for key in ("name", "message", "stack")}}
            case "Sleep":
                run.sleep = self.loop.create_future()
                return await self._sleep(run, run.sleep, datetime.fromisoformat(step["name"]).timestamp() - time.time())
            case "WaitForEvent":
                timeout = step["opts"]["timeout"]
                if (seconds := int(timeout[:-1]) * SECONDS[timeout[-1]]) > 366 * DAY:
                    raise ServerLimitError("the wait is too long")
                run.wait = (step, future := self.loop.create_future())
                try:
                    return await self._sleep(run, future, seconds)
                finally:
                    run.wait = None
        raise NotImplementedError(step["op"])
