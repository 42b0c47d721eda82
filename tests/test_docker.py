from support import REPOSITORY

from yoloforge.utils.yaml_files import read_yaml

DOCKER = REPOSITORY / "docker"


def test_ports_are_published_on_loopback_alone_and_ray_has_its_token_on():
    services = read_yaml(DOCKER / "compose.yaml")["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert len(ports) == 2 and all(port.startswith("127.0.0.1:") for port in ports)
    assert {services[name]["environment"]["RAY_AUTH_MODE"] for name in ("head", "worker")} == {
        "token"
    }
