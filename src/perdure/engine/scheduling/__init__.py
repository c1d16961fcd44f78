"""Where the next job is chosen.

The rules say whose turn it is within an instance. This package says whose turn it is among instances.

    planning   After each change, files what the instance waits for in lanes. Waiting then costs no write.
    lanes      Before a poll, finds the lanes that this worker can serve and that no limit holds.
    choosing   In a poll, picks instances: by priority, then by chart, lane, tenant and limit key in turn.
    lines      Keeps the turns of those who share a limit's key.
    claiming   Gives their tasks the worker's slots.
    permits    Holds the limits across workers.
"""
