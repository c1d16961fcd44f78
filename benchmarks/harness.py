"""Runs measurements in fresh processes, in interleaved rounds, on databases of its own."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
XSTATE = "xstate.cjs"


class BenchmarkError(Exception):
    pass


@dataclass
class Job:
    """A workload, as `module.function`. With a `store` each run gets an empty database as its `url`."""

    name: str
    arguments: dict
    store: str | None = None
    peer: str | None = None
    is_slow: bool = False  # then it runs in only one round of three


@dataclass
class Result:
    """The figures of each round, or why there are none."""

    rounds: list = field(default_factory=list)
    absence: str | None = None

    def __getitem__(self, key):
        values = [figures[key] for figures in self.rounds if figures.get(key) is not None]
        return statistics.median(values) if values else self.absence or "measured only on Linux"

    def percentile(self, percent):
        samples = sorted(sample for figures in self.rounds for sample in figures["samples"])
        return samples[len(samples) * percent // 100] if samples else self.absence


def missing(peer):
    """How to get a peer, unless it is here."""
    if peer.removeprefix("xstate").isdigit():
        if not (shutil.which("node") and (HERE / "node_modules" / peer).exists()):
            return "XState is missing: install Node.js, and run npm install in benchmarks"
    elif not find_spec(peer):
        return f"{peer} is missing: pip install -r benchmarks/requirements.txt"
    return None


class Bench(ExitStack):
    def __init__(self, stores, rounds, is_quick, has_peers):
        super().__init__()
        self.stores, self.rounds, self.is_quick, self.has_peers = stores, rounds, is_quick, has_peers
        self.server = None

    def size(self, full, quick):
        return quick if self.is_quick else full

    def postgres(self):
        """Started on first use, with the default `fsync` and `synchronous_commit`."""
        if self.server is None:
            import pytest

            from tests.postgres import Postgres

            try:
                self.server = self.enter_context(Postgres())
            except pytest.skip.Exception as absence:
                raise BenchmarkError(f"{absence}, or pass --store sqlite") from None
        return self.server

    @contextmanager
    def database(self, store):
        if store == "SQLite":
            # Not in the system's folder for such files, which may be in memory.
            (HERE / "build").mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=HERE / "build") as folder:
                yield f"sqlite:///{folder}/bench.db"
        else:
            url = self.postgres().new_database()
            yield url
            self.server.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def warm(self, url):
        """Read a database's files, so that the system has them in memory and the disk's seeks are not measured."""
        is_file = url.startswith("sqlite")
        folder = Path(url.removeprefix("sqlite:///")).parent if is_file else self.server.folder / "base"
        for path in filter(Path.is_file, folder.rglob("*")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                while file.read(1 << 20):
                    pass

    def run(self, job):
        is_node = job.name == XSTATE
        command = ["node", HERE / "peers" / XSTATE] if is_node else [sys.executable, "-m", "benchmarks.job", job.name]
        with ExitStack() as stack:
            place = {"url": stack.enter_context(self.database(job.store))} if job.store else {}
            given = json.dumps({**job.arguments, **place})
            ended = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, cwd=HERE.parent)
        if ended.returncode:
            raise BenchmarkError(f"{job.name} failed on {given:.200}; the cause is above")
        return json.loads(ended.stdout.splitlines()[-1])

    def compare(self, **jobs):
        """A `Result` by each job's name. They take turns, so that a noisy spell falls on all alike."""
        results = {name: Result() for name in jobs}
        for name, job in jobs.items():
            if job.peer:
                results[name].absence = missing(job.peer) if self.has_peers else "left out by --no-peers"
        for round in range(self.rounds):
            for name, job in jobs.items():
                if not (results[name].absence or (job.is_slow and round % 3)):
                    results[name].rounds.append(self.run(job))
        return results
