import pytest


@pytest.fixture
def quiet(caplog):
    """Instances are started in bulk by an event that they ignore, which is not worth thousands of warnings."""
    caplog.set_level("ERROR", "perdure")
