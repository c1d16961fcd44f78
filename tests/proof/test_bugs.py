import pytest

import perdure
from perdure.analysis import prove, replay
from perdure.demo import CHART
from tests.proof import bugs
from tests.proof.bugs import BUGS


def run_pasted(proof, machine):
    names = {**vars(bugs), "machine": machine}
    exec(proof.test, names)
    [test] = [value for name, value in names.items() if name.endswith("_counterexample")]
    test()


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found_and_the_mended_chart_is_proved(name):
    make, options, reason, story = BUGS[name]
    proof = prove(make(True), **options)
    assert proof.verdict == "fails" and reason in proof.reason
    if story:
        assert [told[: len(start)] for told, start in zip(proof.story, story, strict=True)] == story
    assert prove(make(False), **options).verdict == "holds"
    with pytest.raises((AssertionError, perdure.TransitionError)):
        run_pasted(proof, make(True))
    run_pasted(proof, make(False))


def test_the_demos_order_is_never_left_charged():
    proof = prove(perdure.load(CHART), **bugs.ORDER)
    assert proof.verdict == "holds" and proof.path is None
    assert "order gets only these events from outside: CANCEL, PACKED" in proof.assumptions
    assert 'charge ends with "ch-1" or fails with CardDeclined or fails with ConnectionError' in proof.assumptions


def test_a_path_replays_on_the_simulator_to_its_snapshot():
    machine = bugs.refund_overtakes_charge(True)
    path = prove(machine, **bugs.ORDER).path
    assert path.replay().snapshot == path.snapshot and path.snapshot.state == "refunded"
    with pytest.raises(AssertionError):
        path.replay(lambda snapshot: snapshot.state != "refunding")
    with pytest.raises(AssertionError, match="never_left_charged is false"):
        replay(machine, path.steps, always=bugs.ORDER["always"], input=bugs.ORDER["input"])
    plain = perdure.testing.Simulator(machine, bugs.ORDER["input"], run_actors=False)
    assert [step.apply(plain).state for step in path.steps] == ["refunding", "refunded", "refunded"]
