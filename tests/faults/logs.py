"""The record that is kept outside the database. Each line begins with the id of the process that wrote it."""


def effects_of(folder):
    """One file for all workers, so its lines are in the order in which the effects started."""
    return folder / "effects"


def acknowledgements_of(folder, sender):
    """A line for each of the sender's calls, with `outcome:version` for each event."""
    return folder / f"acknowledged-{sender}"


def beats_of(folder):
    """A line for each beat, with the heart and the time on the machine's monotonic clock."""
    return folder / "beats"


def touches_of(folder):
    """A line for each acknowledged event to a reused id, with the id, the life that took it, and its tag."""
    return folder / "touches"


class Tail:
    """Reads the whole lines that a file has gained."""

    def __init__(self, path):
        path.touch()
        self.path, self.offset, self.count, self.last_writer = path, 0, 0, None

    def read(self):
        with self.path.open("rb") as file:
            file.seek(self.offset)
            text = file.read()
        whole = text[: text.rfind(b"\n") + 1]
        lines = [line.split() for line in whole.decode().splitlines()]
        self.offset += len(whole)
        self.count += len(lines)
        if lines:
            self.last_writer = int(lines[-1][0])
        return [line[1:] for line in lines]
