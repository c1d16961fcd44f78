"""The record that is kept outside the database. Each line begins with the id of the process that wrote it."""

import os
from functools import cache

# No line that `last` is asked for is longer.
_LONGEST_LINE = 16_384


@cache
def _descriptor(path):
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)


class Log:
    """A file that any process may add to."""

    def __init__(self, path):
        self.path, self.offset = path, 0

    def note(self, *words):
        """A line is one write in append mode. A kill can cut it short only where it crosses a page of the file."""
        os.write(_descriptor(self.path), f"\n{os.getpid()} {' '.join(map(str, words))} .\n".encode())

    def read(self):
        """The whole lines that it has gained since this object last read it, as lists of words."""
        text = self._from(self.offset)
        whole = text[: text.rfind(b"\n") + 1]
        self.offset += len(whole)
        return [line.split()[1:-1] for line in whole.decode().split("\n") if line.endswith(" .")]

    def last(self, *default):
        return self._last()[1:] or default

    def last_writer(self):
        return int(words[0]) if (words := self._last()) else None

    def count(self, writers):
        """How many lines these processes have written."""
        starts = tuple(f"{pid} " for pid in writers)
        with self.path.open() as file:
            return sum(line.startswith(starts) for line in file)

    def _last(self):
        text = self._from(max(os.fstat(_descriptor(self.path)).st_size - _LONGEST_LINE, 0))
        return text.rpartition(b" .\n")[0].rpartition(b"\n")[2].decode().split()

    def _from(self, offset):
        descriptor = _descriptor(self.path)
        return os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)


class Logs:
    """The logs of one run. Times are those of the machine's monotonic clock, unless they are the database's."""

    def __init__(self, folder):
        self.folder = folder
        # The accounts' effects, with instance, name and key. One file for all workers has them in the order of starts.
        self.effects = Log(folder / "effects")
        # What the operator and the typed charts' functions saw: the instance, a word for what it was, and a value.
        self.sightings = Log(folder / "sightings")
        # The heart and the time of each beat, and the time of each call under the rate.
        self.beats, self.paces = Log(folder / "beats"), Log(folder / "paces")
        # Each acknowledged event to a reused id, with the id, the life that took it, and its tag.
        self.touches = Log(folder / "touches")
        # The type of each error that the last released process got.
        self.released_errors = Log(folder / "released-errors")
        # From the supervisor: the position up to which calls may be made, the stage, and the run's state. That is
        # `tense` around a spell and in a short run, `calm` at other times, and then `over` or `abandoned`.
        self.gate = Log(folder / "gate")
        # From the checker: how many rounds it has checked, the database's time before which it has seen all that
        # finished, the number of the reused ids' life, and the stage whose keys it has.
        self.checked = Log(folder / "checked")
        # From the operator: how many rounds had been checked, and the instances and journal entries that then went.
        self.retained = Log(folder / "retained")
        # From the operator: a line once all data is under the last key.
        self.reencrypted = Log(folder / "reencrypted")

    def acknowledgements(self, caller):
        """For each call of a sender or the operator: its round, its number, the round's calls, and its outcomes."""
        return Log(self.folder / f"acknowledged-{caller}")

    def position(self, caller):
        round, number, calls, *_ = self.acknowledgements(caller).last(0, -1, 1)
        return int(round) + (int(number) + 1) / int(calls)

    def is_calm(self):
        """Reused ids matter most around a spell, and at that pace they would take much of a long run's time."""
        return self.gate.last()[2] == "calm"

    def checker(self):
        return tuple(map(int, self.checked.last(0, 0, 0, 0)))
