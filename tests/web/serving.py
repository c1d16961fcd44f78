"""A chart, and a real server for it on loopback."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

import perdure
from tests.waiting import until

JSON = {"Content-Type": "application/json"}

CHART = {
    "id": "order",
    "initial": "open",
    "states": {
        "open": {
            "on": {
                "NOTE": {"actions": {"type": "@xstate.assign", "context": {"note": {"@expr": "event.note"}}}},
                "RING": {"actions": [{"type": "@xstate.emit", "event": {"type": "RANG", "n": n}} for n in (1, 2)]},
                "PAY": "paying",
            }
        },
        "paying": {"invoke": {"src": "charge", "onDone": "paid"}},
        "paid": {"type": "final", "output": {"@expr": "event.output"}},
    },
}


def charge(context):
    if context.get("note") == "decline":
        raise perdure.Failure("declined")
    return "charged"


ORDER = perdure.load(CHART, actors={"charge": charge})


@contextmanager
def serving(app, **options):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            with httpx.Client(base_url=address, trust_env=False, verify=False, timeout=20) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(10)
    assert not thread.is_alive(), "a response outlived its client"


def problem(response, status):
    """Check that it is a problem with this status, and give its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]
