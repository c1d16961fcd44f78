"""Telling a resumed loop, which has been given no snapshot yet, that a deferred event is ready."""

from contextvars import ContextVar

# The machine whose latest snapshot in this context has a release. Only calls that applications make set it.
release_ready: ContextVar[object | None] = ContextVar("release_ready", default=None)
