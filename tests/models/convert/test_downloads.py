"""Named starts, against a stand-in for their makers' release on loopback."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from support import easy_dataset, shared, yoloforge

from yoloforge.config.loading import load_params
from yoloforge.config.named_starts import NAMED_STARTS
from yoloforge.config.schema import ModelParams
from yoloforge.errors import DownloadError
from yoloforge.models.convert import downloads
from yoloforge.models.convert.downloads import fetch
from yoloforge.models.convert.loading import read_weights
from yoloforge.project.choices import default_start
from yoloforge.project.choices.suggest import BACKBONE
from yoloforge.project.fingerprints import weights_fingerprint

CONTENT = bytes(range(256)) * 10_000


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A server that every start points to. As GitHub does, it redirects to the file."""
    state = SimpleNamespace(files={}, requests=[], cut=None, stalls=False)
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            folder, name = self.path.split("/")[1:]
            if folder == "release":
                state.requests.append(name)
                self.send_response(302)
                self.send_header("Location", f"/objects/{name}")
                self.end_headers()
            elif state.stalls:
                ended.wait()
            elif name in state.files:
                self.send_response(200)
                self.send_header("Content-Length", str(len(state.files[name])))
                self.end_headers()
                self.wfile.write(state.files[name][: state.cut])
            else:
                self.send_error(404)

        def log_message(self, *_):
            pass

    def publish(name, content):
        start = NAMED_STARTS[name]._replace(sha256=hashlib.sha256(content).hexdigest())
        monkeypatch.setitem(NAMED_STARTS, name, start)
        state.files[start.file] = content

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}/release"
        for name, start in NAMED_STARTS.items():
            moved = start._replace(release=start.release._replace(address=address))
            monkeypatch.setitem(NAMED_STARTS, name, moved)
        monkeypatch.delenv("YOLOFORGE_WEIGHTS")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.publish = publish
        state.cached = lambda: [path for path in tmp_path.glob("cache/**/*") if path.is_file()]
        yield state
        ended.set()
        server.shutdown()


def test_a_start_is_downloaded_once(release):
    release.publish("yolov7-x", CONTENT)
    assert [fetch("yolov7-x").read_bytes() for _ in range(2)] == [CONTENT] * 2
    assert release.requests == ["yolov7x.pt"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("altered", "SHA-256"), ("cut", "cut short"), ("missing", "Not Found"), ("stalls", "timed")],
)
def test_a_bad_download_is_refused_and_leaves_nothing(release, monkeypatch, fault, words):
    monkeypatch.setattr(downloads, "_TIMEOUT_S", 0.3 if fault == "stalls" else 30)
    release.publish("yolox-s", CONTENT)
    served = {"altered": {"yolox_s.onnx": CONTENT[::-1]}, "missing": {}}
    release.files = served.get(fault, release.files)
    release.cut = 1000 if fault == "cut" else None
    release.stalls = fault == "stalls"
    with pytest.raises(DownloadError, match=f"(?s){words}.*YOLOFORGE_WEIGHTS"):
        fetch("yolox-s")
    assert release.cached() == []


def test_a_cached_file_that_was_altered_is_downloaded_again(release):
    release.publish("yolox-s", CONTENT)
    fetch("yolox-s").write_bytes(CONTENT[::-1])
    assert fetch("yolox-s").read_bytes() == CONTENT


def test_with_a_folder_of_the_users_nothing_is_downloaded(release, tmp_path, monkeypatch):
    release.publish("yolox-s", CONTENT)
    model = ModelParams(weights="yolox-s")
    published = weights_fingerprint(model)
    monkeypatch.setenv("YOLOFORGE_WEIGHTS", str(tmp_path))
    with pytest.raises(DownloadError, match=r"has no yolox_s\.onnx"):
        fetch("yolox-s")

    (tmp_path / "yolox_s.onnx").write_bytes(CONTENT)
    assert weights_fingerprint(model) == published
    (tmp_path / "yolox_s.onnx").write_bytes(b"any hash will do")
    assert fetch("yolox-s").read_bytes() == b"any hash will do"
    assert weights_fingerprint(model) != published
    assert release.requests == []


def test_an_official_yolov7_is_read_by_name(release):
    release.publish("yolov7-tiny", shared("oracles/official_checkpoint/bccd-tiny.pt").read_bytes())
    assert read_weights("yolov7-tiny").spec.classes == ("Platelets", "RBC", "WBC")


def test_init_fetches_its_start_or_else_says_so_and_takes_the_backbone(release, tmp_path):
    data = easy_dataset(tmp_path / "data", {"train": 8, "val": 2, "test": 2})
    options = "--data", data, "--minutes", 1
    done = yoloforge("init", tmp_path / "without", *options)
    assert "could not download yolox-nano" in done.stderr and "ImageNet" in done.stderr
    model = load_params(tmp_path / "without/params.yaml").model
    assert (model.name, model.weights, model.backbone) == ("yolov7-tiny", None, BACKBONE)

    release.publish("yolox-nano", shared("weights/yolox_nano.onnx").read_bytes())
    assert "Apache-2.0" in yoloforge("init", tmp_path / "with", *options).stdout
    model = load_params(tmp_path / "with/params.yaml").model
    assert (model.name, model.weights, model.backbone) == ("yolox-nano", "yolox-nano", None)
    assert len(release.cached()) == 1


@pytest.mark.parametrize(
    ("wanted", "at_hand", "taken"),
    [
        ("yolox-s", ["yolox_nano.onnx", "yolox_tiny.onnx", "yolox_m.onnx"], "yolox-tiny"),
        ("yolox-nano", ["yolox_tiny.onnx"], "yolox-tiny"),
        ("yolox-nano", ["yolox_m.onnx", "yolov7-tiny.pt"], None),
    ],
)
def test_a_start_at_hand_stands_in_unless_it_is_too_slow_or_under_the_gpl(
    tmp_path, monkeypatch, wanted, at_hand, taken
):
    monkeypatch.setenv("YOLOFORGE_WEIGHTS", str(tmp_path))
    for name in at_hand:
        shutil.copyfile(__file__, tmp_path / name)
    assert default_start.obtain(wanted) == taken


def test_the_table_has_the_published_addresses_and_hashes():
    published = shared("starts.md").read_text()
    for start in NAMED_STARTS.values():
        (row,) = (line for line in published.splitlines() if line.startswith(f"| `{start.file}`"))
        assert start.sha256 in row and f"`{start.release.address}/FILE`" in published
