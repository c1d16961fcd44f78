"""The order in which parallel workers are given the tests."""

from collections import defaultdict

import pytest


def spread(items):
    """Deal each file's tests evenly over the whole run.

    The tests of a file are alike. In their own order, all workers would wait on servers together, and at other times
    all would compete for the processor. Tests that share a module's fixture stay together on one worker.
    """
    files, position = defaultdict(list), {}
    for item in items:
        if _shares_a_fixture(item) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
        if item.get_closest_marker("xdist_group"):
            position[item] = 0
        else:
            files[item.path].append(item)
    for tests in files.values():
        position.update((item, index / len(tests)) for index, item in enumerate(tests))
    items.sort(key=position.get)


def _shares_a_fixture(item):
    fixtures = item._fixtureinfo.name2fixturedefs.values()
    return any(definitions[-1].scope in ("module", "class") for definitions in fixtures)
