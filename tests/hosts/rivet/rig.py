"""Real rivetkit with its engine, and uvicorn for the Python side."""

import itertools
import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import uvicorn

from perdure.hosts import rivet
from tests.servers import SERVERS, free_port, is_listening, program
from tests.waiting import until

TOKEN = "a-token-for-these-tests"
EXAMPLE = Path(__file__).parents[3] / "examples" / "rivet"


class Endpoint:
    """Serves each scope with an app of its own, so that tests share one Rivet and nothing else."""

    def __init__(self):
        self.apps, self.port = {}, free_port()

    async def route(self, scope, receive, send):
        await self.apps[scope["path"].split("/")[1]](scope, receive, send)

    def start(self):
        options = {"interface": "asgi3", "lifespan": "off", "log_config": None, "timeout_graceful_shutdown": 1}
        self.server = uvicorn.Server(uvicorn.Config(self.route, host="127.0.0.1", port=self.port, **options))
        self.thread = threading.Thread(target=self.server.run, daemon=True)
        self.thread.start()
        until(lambda: self.server.started)

    def stop(self):
        self.server.should_exit = True
        self.thread.join(30)


class Rivet:
    def __init__(self, folder):
        self.node = program("node", "install Node 20 or newer")
        modules = SERVERS / "rivet" / "node_modules"
        if not (modules / "rivetkit").is_dir():
            pytest.skip("rivetkit is missing; run .ci/servers")
        if not Path("/proc/self/environ").exists():
            pytest.skip("the engine's process is found through /proc; run this on Linux")
        (folder / "node_modules").symlink_to(modules)
        (folder / "perdure.mjs").write_text(rivet.actor_source(), encoding="utf-8")
        shutil.copy(EXAMPLE / "server.mjs", folder)
        self.folder, self.endpoint, self.scopes = folder, Endpoint(), itertools.count()
        # The engine also takes ports just above its own.
        self.port = until(lambda: not any(map(is_listening, range(port := free_port(), port + 11))) and port)
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        settings = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "PERDURE_ENDPOINT": f"http://127.0.0.1:{self.endpoint.port}",
            "PERDURE_TOKEN": TOKEN,
            "RIVET__TELEMETRY__ENABLED": "false",
            "RIVETKIT_STORAGE_PATH": str(self.folder),
            "RIVET_RUN_ENGINE_HOST": "127.0.0.1",
            "RIVET_RUN_ENGINE_PORT": str(self.port),
        }
        log = self.folder / "node.log"
        with log.open("w") as output:
            command = [self.node, "server.mjs"]
            self.process = subprocess.Popen(command, cwd=self.folder, env=settings, stdout=output, stderr=output)
        until(lambda: "ready" in log.read_text().splitlines() or self.process.poll() is not None, 90)
        assert self.process.poll() is None, log.read_text()

    def processes(self):
        """Node and the engine that it started, which detaches itself but inherits the name of our folder."""
        mark, found = f"RIVETKIT_STORAGE_PATH={self.folder}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if mark in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
        return found

    def kill(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        until(lambda: not (self.processes() or is_listening(self.port)))

    @contextmanager
    def open_host(self, machines, deps=None, retry=None, workflows=None):
        yield RealHost(self, machines, deps, retry, workflows)


class PatientClient(rivet.Client):
    def result(self, id, timeout="60s"):
        return super().result(id, timeout)


class RealHost(PatientClient):
    def __init__(self, server, machines, deps, retry, workflows):
        self.server, self.scope = server, f"test-{next(server.scopes)}"
        self.make_app = lambda: rivet.create_app(machines, token=TOKEN, deps=deps, retry=retry, workflows=workflows)
        server.endpoint.apps[self.scope] = self.make_app()
        super().__init__(server.url, machines, token=TOKEN, scope=self.scope)

    def restart(self):
        self.server.endpoint.stop()
        self.server.endpoint.apps[self.scope] = self.make_app()
        self.server.endpoint.start()
