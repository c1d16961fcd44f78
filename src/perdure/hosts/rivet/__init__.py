"""Charts on Rivet: a JavaScript actor keeps each instance, and calls Python for its transitions and actions."""

from perdure.hosts.rivet.adapter import Adapter, create_adapter
from perdure.hosts.rivet.app import actor_source, create_app
from perdure.hosts.rivet.client import Client, RivetError
from perdure.hosts.rivet.context import Context
from perdure.hosts.rivet.loop import create_durable, create_durable_adapter

__all__ = [
    "Adapter",
    "Client",
    "Context",
    "RivetError",
    "actor_source",
    "create_adapter",
    "create_app",
    "create_durable",
    "create_durable_adapter",
]
