"""Runs the agent of `chart.py`: it streams, is killed in the middle of a tool, goes on, is forked, and is erased.

python agent.py            with encryption, which needs the extra `encryption`
python agent.py --plain    without
"""

import base64
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from chart import Approve, Ask, agent, note

import perdure

SECRET = "4111-1111-1111-1111"


def open_engine(folder: Path) -> perdure.Engine:
    keys = os.environ["AGENT_KEYS"].split()
    return perdure.Engine(f"sqlite:///{folder}/agent.db", [agent], deps=folder, lease="1s", encryption_keys=keys)


@contextmanager
def worker(folder: Path) -> Iterator[None]:
    """A worker in another process, which is killed at the end of the block."""
    with subprocess.Popen([sys.executable, __file__, "--work", folder]) as process:
        try:
            yield
        finally:
            process.kill()
    note(folder, f"killed, with status {process.returncode}")


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.02)


def ask(engine: perdure.Engine, id: str, text: str) -> int:
    """Returns the version that the answer follows."""
    return engine.send(id, Ask(text=text), strict=True).version or 0


def show_answer(engine: perdure.Engine, id: str, after: int) -> None:
    """This is all that a client needs. It is given no event's payload and no context."""
    for item in engine.stream(id, after, kinds=["progress", "emit"], timeout="1 min"):
        if item.kind == "emit":
            break
        if item.number == 1:  # An attempt begins, so the answer does too.
            print(f"{id}: " if item.attempt == 1 else f"\n{id}, again: ", end="")
        print(item.data, end="", flush=True)
    print()


def has_secret(folder: Path) -> bool:
    # Another process reads them, since closing a SQLite file drops all of this one's locks on it.
    script = "import sys; sys.exit(any(sys.argv[1].encode() in open(it, 'rb').read() for it in sys.argv[2:]))"
    return subprocess.call([sys.executable, "-c", script, SECRET, *folder.glob("agent.db*")]) == 1


def main(folder: Path, engine: perdure.Engine) -> None:
    engine.start(agent, id="chat-1")
    (folder / "outage").touch()
    with worker(folder):
        show_answer(engine, "chat-1", ask(engine, "chat-1", f"Can I return my kettle? My card is {SECRET}."))
        first_turn = engine.get("chat-1").version
        asked = ask(engine, "chat-1", "Then please refund it.")
        wait_until(lambda: engine.list(parent="chat-1", state="asking"))
        engine.send(engine.list(parent="chat-1", state="asking")[0].id, Approve())
        wait_until(lambda: "send_receipt" in (folder / "calls.log").read_text())
    (folder / "outage").unlink()
    with worker(folder):
        show_answer(engine, "chat-1", asked)
        engine.fork("chat-1", at=first_turn, id="chat-2")
        show_answer(engine, "chat-2", ask(engine, "chat-2", "Tell me again."))
    print((folder / "calls.log").read_text(), end="")
    print("the card is in the files:", has_secret(folder))
    print("erased:", engine.erase("chat-1") + engine.erase("chat-2"))
    print("the card is in the files:", has_secret(folder))


if __name__ == "__main__":
    if "--work" in sys.argv:
        open_engine(Path(sys.argv[-1])).work()
    else:
        os.environ["AGENT_KEYS"] = "" if "--plain" in sys.argv else base64.b64encode(os.urandom(32)).decode()
        with tempfile.TemporaryDirectory() as name, open_engine(Path(name)) as engine:
            main(Path(name), engine)
