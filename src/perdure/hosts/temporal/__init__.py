"""Charts as Temporal workflows.

`execution` and `jobs` drive the rules in a workflow, `services` is what its activities do, and `wire` is the codec for
the records in `state`. None of them knows the SDK, whose calls are all in `workflow`, `worker` and `client`.
"""

from perdure.errors import extra

with extra("temporalio"):
    from perdure.hosts.temporal.client import MachineClient
    from perdure.hosts.temporal.worker import create_replayer, create_worker

__all__ = ["MachineClient", "create_replayer", "create_worker"]
