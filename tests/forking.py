"""Processes that start in milliseconds, as forks of a server that has done the imports and nothing else.

The server has no thread, engine or connection, so a fork is as good as a new process unless start-up is the subject.
"""

import multiprocessing
import os

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["perdure.engine.engine", "perdure.engine.store.postgres", "perdure.engine.store.sqlite", "tests.faults.checker"]
)


def _run(function, arguments):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    function(*arguments)


class Forked:
    """Calls a module's function in a process of its own, without its standard error. It is ended like a `Popen`."""

    def __init__(self, function, *arguments):
        self.process = CONTEXT.Process(target=_run, args=(function, arguments))
        self.process.start()

    def kill(self):
        self.process.kill()

    def wait(self):
        self.process.join()
        return self.process.exitcode
