import pytest

from tests.support.sandbox import require_namespaces


def pytest_collection_modifyitems(config, items):
    """These take minutes and gigabytes, so they run only when asked for: -m frameworks."""
    if "frameworks" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("frameworks")])
        items[:] = [item for item in items if not item.get_closest_marker("frameworks")]


@pytest.fixture
def two_hosts(make_cluster):
    """With separate disks, and no route out."""
    require_namespaces()
    return make_cluster(2)
