import pytest
from support import export_to, small_card, used_network


@pytest.fixture(scope="session")
def network():
    return used_network(small_card(3, "yolov7", aux=True, resolution=96, extent=(1.0, 0.5625)))


@pytest.fixture(scope="session")
def exported(network, tmp_path_factory):
    return export_to(tmp_path_factory.mktemp("export"), network)
