import pytest

from tests.deploy.helm import Helm
from tests.deploy.processes import Processes


@pytest.fixture(scope="session")
def helm(tmp_path_factory):
    """Helm with no cluster."""
    return Helm(tmp_path_factory.mktemp("helm"))


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes
