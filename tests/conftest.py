import pytest

import evaluator


def pytest_collection_modifyitems(items):
    if evaluator.glance("sm_90").gpu:
        marker, reason = "no_gpu", "tests what happens without a GPU, and this machine has one"
    else:
        marker, reason = "gpu", "needs an NVIDIA GPU"
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def executor():
    """One for all tests, since starting it takes seconds."""
    with evaluator.LocalExecutor() as warm:
        warm.machine()
        yield warm
