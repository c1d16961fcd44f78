"""Whether memory and the database's size level off."""

import subprocess
from statistics import median

LEVEL, GROWS, TOO_SHORT, NOT_JUDGED = "levels off", "GROWS", "too short to judge", "not judged"
# In the first half of this many events the caches fill, and the database is vacuumed a few times.
FEWEST_EVENTS = 400_000
# A database that grew in step with a run's events would end at about 1.45. A process begins with most of its memory.
# SQLite's log is not judged: it grows for as long as a frozen reader holds up its checkpoints.
_TOLERANCES = {"database": 1.25, "worker": 1.1, "sender": 1.1}


def memory_of(process):
    """Its resident bytes."""
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)]))


def ratio(samples):
    """The usual size in the last quarter of the (events, bytes), against the peak of their first half."""
    sizes = [size for _, size in samples]
    return median(sizes[len(sizes) * 3 // 4 :]) / max(*sizes[: (len(sizes) + 1) // 2], 1)


def verdict(name, samples):
    if name not in _TOLERANCES:
        return NOT_JUDGED
    if samples[-1][0] - samples[0][0] < FEWEST_EVENTS:
        return TOO_SHORT
    return LEVEL if ratio(samples) <= _TOLERANCES[name] else GROWS


def describe(name, samples):
    """The peak of each eighth of the samples, and the verdict."""
    parts = [samples[len(samples) * part // 8 : len(samples) * (part + 1) // 8] for part in range(8)]
    peaks = " ".join(f"{max(size for _, size in part) / 2**20:.1f}" for part in parts if part)
    return f"{peaks} MiB from event {samples[0][0]:,}; {ratio(samples):.2f}×: {verdict(name, samples)}"
