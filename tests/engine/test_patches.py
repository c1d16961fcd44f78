import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.engine.instance.patches import difference, patched

# Few values, among them those that Python takes for equal, so that the two sides often nearly agree.
VALUES = st.recursive(
    st.sampled_from(
        [None, 0, 0.0, -0.0, False, 1, 1.0, True, "", "a", *("a" * 300 + end for end in ("", "b")), "b" + "a" * 250]
    ),
    lambda members: st.lists(members, max_size=4) | st.dictionaries(st.sampled_from("abcd"), members),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=600, deadline=None)
@given(VALUES, VALUES)
def test_a_stored_patch_gives_the_new_value_exactly_and_leaves_the_old_one_alone(old, new):
    before, patch = json.dumps(old), json.loads(json.dumps(difference(old, new)))
    assert (patch is None) == (before == json.dumps(new))
    assert (json.dumps(patched(old, patch) if patch else old), json.dumps(old)) == (json.dumps(new), before)


def test_a_small_change_to_a_large_value_is_a_small_patch():
    items = [{"n": number} for number in range(1000)]
    old = {"queue": items, "log": items, "slots": [None] * 1000, "byname": {str(it["n"]): it for it in items}}
    names = {name: it for name, it in old["byname"].items() if name not in ("0", "500")} | {"new": 1}
    new = {"queue": items[3:], "log": [*items, 1], "slots": [*[None] * 500, 7, *[None] * 499], "byname": names}
    patch = difference(old, new)
    assert (patched(old, patch), len(json.dumps(patch)) < 400) == (new, True)


TALK = [f"message {number}" for number in range(500)]


@pytest.mark.parametrize("shape", [list, "".join])
@pytest.mark.parametrize("new", [[*TALK, "x"], [*TALK[2:], "x"], ["x", *TALK]], ids=["append", "window", "prepend"])
def test_a_conversation_that_moves_on_is_a_small_patch(shape, new):
    patch = difference(shape(TALK), json.loads(json.dumps(shape(new))))
    assert (patched(shape(TALK), patch), len(json.dumps(patch)) < 100) == (shape(new), True)


def test_a_window_behind_a_first_member_that_stays_is_a_small_patch():
    new = [TALK[0], *TALK[2:], "x"]
    assert (patched(TALK, patch := difference(TALK, new)), len(json.dumps(patch)) < 100) == (new, True)
