"""The inspector: pages rendered on the server, which work without their script."""

from perdure.web.inspector import (
    actions,
    audit,
    bulk,
    charts,
    dead_letters,
    incidents,
    instances,
    lists,
    login,
    workers,
)
from perdure.web.inspector.pages import refusal_page

# The login's router is last, since it also answers for every path that no other has.
ROUTERS = [
    module.router
    for module in (charts, lists, instances, actions, incidents, dead_letters, bulk, audit, workers, login)
]

__all__ = ["ROUTERS", "refusal_page"]
