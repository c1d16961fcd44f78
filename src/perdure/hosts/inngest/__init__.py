"""Charts on Inngest: `RelayHost` is a full host, and `create_durable` runs one chart inside a function of your own."""

from perdure.errors import extra

with extra("inngest"):
    from perdure.hosts.inngest.adapter import create_adapter, create_durable
    from perdure.hosts.inngest.inbox import WaitTimeoutError, message
    from perdure.hosts.inngest.relay.host import RelayHost

__all__ = ["RelayHost", "WaitTimeoutError", "create_adapter", "create_durable", "message"]
