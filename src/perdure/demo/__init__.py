"""An order, as a chart that any host can run. Its `deps` is a `Provider`."""

from pathlib import Path

from perdure.core.loading import load
from perdure.core.machine import Machine
from perdure.demo import functions

CHART = Path(__file__).with_name("order.yaml")


def order_machine() -> Machine:
    return load(CHART, actions=functions, actors=functions)
