"""Finding the servers that tests start. `.ci/servers` installs them."""

import os
import random
import shutil
import socket
from pathlib import Path

import pytest

SERVERS = Path(__file__).parents[1] / ".servers"
_RESERVED = []


def program(name, how, *folders):
    """The path of a program. Without it the test is skipped, saying `how` to get it."""
    places = [*SERVERS.glob("*/bin"), *folders, os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(map(str, places))) or pytest.skip(f"{name} is missing; {how}")


def free_port():
    """A server may bind it much later, or again after a restart, so nothing else must take it meanwhile.

    It is below the ports that systems give to clients, and other test processes see that its UDP twin is taken.
    """
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        twin = socket.socket(type=socket.SOCK_DGRAM)
        try:
            twin.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            twin.close()
        else:
            _RESERVED.append(twin)
            return port
    raise OSError("no port is free")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
