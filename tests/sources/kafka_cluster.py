"""librdkafka's mock cluster, through the C functions that the Python client does not wrap."""

import ctypes
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from confluent_kafka import cimpl

_LIBRARY = ctypes.CDLL(cimpl.__file__)
_PRODUCER = 0


def _call(name, result, *arguments):
    function = getattr(_LIBRARY, f"rd_kafka_{name}")
    function.restype = result
    return function(*arguments)


class Cluster:
    def __init__(self, pointer):
        self.pointer = pointer
        self.address = _call("mock_cluster_bootstraps", c_char_p, pointer).decode()

    def delay_first_rebalance(self, milliseconds):
        """Older releases, such as the lowest that perdure allows, always take 3 seconds."""
        if hasattr(_LIBRARY, "rd_kafka_mock_group_initial_rebalance_delay_ms"):
            _call("mock_group_initial_rebalance_delay_ms", None, self.pointer, c_int(milliseconds))


@contextmanager
def mock_cluster():
    error = ctypes.create_string_buffer(512)
    owner = c_void_p(_call("new", c_void_p, c_int(_PRODUCER), None, error, c_size_t(len(error))))
    assert owner, error.value
    pointer = c_void_p(_call("mock_cluster_new", c_void_p, owner, c_int(1)))
    assert pointer, "the mock cluster did not start"
    try:
        yield Cluster(pointer)
    finally:
        _call("mock_cluster_destroy", None, pointer)
        _call("destroy", None, owner)
