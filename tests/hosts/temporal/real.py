"""A real server, and the contract's host on it."""

import asyncio
import subprocess
import threading
import uuid
from contextlib import contextmanager
from datetime import timedelta

from temporalio.client import Client

from perdure.hosts.temporal import MachineClient, create_worker
from tests.servers import free_port, is_listening, program
from tests.waiting import until


@contextmanager
def event_loop():
    """Gives a function that runs a coroutine on a loop in another thread."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def finish():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(170)

    try:
        yield run
    finally:
        run(finish())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Server:
    def __init__(self, address, run):
        self.address, self.run = address, run
        self.client = until(self.connect, 60)

    def connect(self):
        try:
            client = self.run(Client.connect(self.address))
            self.run(client.count_workflows())
        except Exception:
            return None
        return client


@contextmanager
def serving():
    port = free_port()
    command = [program("temporal", "run .ci/servers"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    # Timers otherwise fire up to a second late.
    options = ["--port", str(port), "--dynamic-config-value", 'history.timerProcessorMaxTimeShift="20ms"']
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: is_listening(port), 60)
            with event_loop() as run:
                yield Server(f"127.0.0.1:{port}", run)
        finally:
            process.kill()


class RealHost:
    """Tests share a server and use the same ids, so each puts a prefix before them."""

    def __init__(self, server, machines, **options):
        self.server, self.run, self.machines, self.options = server, server.run, machines, options
        self.queue = uuid.uuid4().hex
        self.client = MachineClient(server.client, task_queue=self.queue)
        self.worker = None

    def id(self, id):
        # The contract's charts name the instance that they send to, and children's ids have the prefix already.
        return id if id.startswith(self.queue) or (id == "b" and self.has_other) else f"{self.queue}-{id}"

    @property
    def has_other(self):
        return any(machine.id == "other" for machine in self.machines)

    def handle(self, id, **options):
        return self.server.client.get_workflow_handle(self.id(id), **options)

    def start(self, chart, id, input=None):
        return self.run(self.client.start(chart, self.id(id), input))

    def __getattr__(self, name):
        return lambda id, *arguments: self.run(getattr(self.client, name)(self.id(id), *arguments))

    def restart(self):
        async def start():
            # A task that was meant for the worker before a restart would otherwise wait ten seconds for it.
            waits = ("graceful_shutdown_timeout", "sticky_queue_schedule_to_start_timeout")
            options = {**dict.fromkeys(waits, timedelta(seconds=1)), "lease": "5s", **self.options}
            worker = create_worker(self.server.client, task_queue=self.queue, machines=self.machines, **options)
            return await worker.__aenter__()

        self.stop()
        self.worker = self.run(start())

    def stop(self):
        if self.worker:
            self.run(self.worker.shutdown())
        self.worker = None
