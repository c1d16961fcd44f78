import signal

import pytest

from perdure.testing import Simulator
from tests.examples.programs import imported, printed


@pytest.mark.parametrize("is_plain", [False, True], ids=["encrypted", "plain"])
def test_it_streams_survives_a_kill_between_steps_is_forked_and_leaves_no_secret(tmp_path, is_plain):
    lines = printed("agent/agent.py", tmp_path, *["--plain"] * is_plain)
    found = "I found: a kettle, 42 euros; 30 days to return. "
    assert lines[:3] == [f"chat-1: {found}", "chat-1: I found: refunded. ", f"chat-2: {found}"]
    kill = lines.index(killed := f"killed, with status {-signal.SIGKILL}")
    before, after = lines[3:kill], lines[kill + 1 : lines.index(killed, kill + 1)]
    assert [line.split()[0] for line in before[2:]] == ["reverse_charge", "book_pickup", "send_receipt"]
    # Only the step that was under way runs again, under its key. The fork repeats no refund, and has its own keys.
    assert after[0] == before[-1] and sorted(line.split()[0] for line in after[1:]) == ["find_order", "read_policy"]
    assert len({line.split()[1] for line in before + after}) == 7
    assert lines[-3:] == [f"the card is in the files: {is_plain}", "erased: 7", "the card is in the files: False"]


@pytest.fixture
def refunding(tmp_path):
    chart = imported("agent/chart.py")
    simulator = Simulator(chart.agent, deps=tmp_path)
    simulator.send(chart.Ask(text="refund it"))
    return simulator


def test_a_call_that_nobody_approves_never_runs(refunding, tmp_path):
    assert refunding.advance("23h").state == "calling"
    assert refunding.advance("1h").context["messages"][-1]["text"] == "I found: denied."
    assert not (tmp_path / "calls.log").exists()


def test_an_approved_call_runs(refunding):
    refunding.send("Approve", to=refunding.invocations[0].id)
    assert "".join(refunding.progress) == "I found: refunded. "
