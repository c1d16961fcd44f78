"""The processes of a fault run, each known by its role and number."""

import json
import multiprocessing
import os
import signal
import sys
from dataclasses import asdict
from multiprocessing.connection import wait

from tests.faults import application
from tests.faults.release import ROOT
from tests.forking import CONTEXT


def _begin(arguments, errors, released):
    """Its standard input ends when the supervisor does."""
    os.dup2(multiprocessing.parent_process().sentinel, 0)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    if released:
        os.chdir(ROOT)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(released), os.environ.get("PYTHONPATH")]))
        os.execv(sys.executable, [sys.executable, "-m", application.__name__, *arguments])
    application.main(*arguments)


class Processes(dict):
    """Those of the first stage run the code at `released`, or the current code if there is none."""

    def __init__(self, store, folder, sizes, released):
        self.store, self.folder, self.sizes, self.released, self.stages = store, folder, sizes, released, {}

    def launch(self, key, stage):
        (role, number), is_released = key, stage == application.RELEASED
        url = self.store.released_url if is_released else self.store.direct_url if role == "checker" else self.store.url
        arguments = [role, str(number), str(stage), url, str(self.folder), json.dumps(asdict(self.sizes))]
        process = CONTEXT.Process(target=_begin, args=[arguments, self.errors(key), is_released and self.released])
        process.start()
        self[key], self.stages[key] = process, stage
        return process

    def kill(self, key):
        """Says whether it was still running."""
        process = self.pop(key)
        process.kill()
        process.join()
        return process.exitcode == -signal.SIGKILL

    def kill_all(self):
        for key in list(self):
            self.kill(key)

    def ended(self):
        """The exit status of each that has ended by itself."""
        ready = wait([process.sentinel for process in self.values()], timeout=0)
        return {key: process.exitcode for key, process in self.items() if process.sentinel in ready}

    def of(self, *roles):
        return [key for key in self if key[0] in roles]

    def errors(self, key):
        return self.folder / f"{key[0]}-{key[1]}.log"

    def last_words(self, key):
        return self.errors(key).read_text().strip().rpartition("\n")[2]
