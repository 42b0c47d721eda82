"""The `view` and `runs` commands, which each serve a web page until they are stopped."""

import contextlib
import signal
import time
import webbrowser
from collections.abc import Callable

from yoloforge.cli.stages import bring_up_to_date
from yoloforge.errors import YoloforgeError
from yoloforge.integrations.fiftyone.database import fiftyone_database
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.servers import LOOPBACK, require_free_port


def view(port: int) -> None:
    """Bring the project's FiftyOne dataset up to date, and serve the app on it."""
    project = Project()
    require_free_port(port)
    if not project.audit.exists():
        console.say("Reading the dataset first, with `dvc repro ingest`.")
        bring_up_to_date("ingest")
    _stop_cleanly_on_signals()
    with fiftyone_database(project.viewer_database):
        from yoloforge.integrations.fiftyone import dataset, layout

        def keep_tile_tags() -> None:
            """Open the dataset, which moves the tags of suspects' tiles to their boxes."""
            with dataset.opened(project):
                pass

        with layout.app(dataset.up_to_date(project), port):
            console.say(
                "Tag a suspect `accept`, tag a label or an image `drop`, or edit a label. "
                "Then run `yoloforge pull`."
            )
            _hold_open("FiftyOne", port, meanwhile=keep_tile_tags)


def runs(port: int | None) -> None:
    """Open MLflow's UI on the project's runs, and start a server for it if there is none."""
    from yoloforge.integrations.mlflow.sender import OutboxSender
    from yoloforge.integrations.mlflow.store import runs_page, tracking_uri, ui

    project = Project()
    OutboxSender(project).deliver()  # what `yoloforge.train` has recorded
    uri = tracking_uri(project)
    if uri.startswith(("http://", "https://")):
        if port:
            raise YoloforgeError("--port: MLFLOW_TRACKING_URI names a server, so none is started")
        console.say("The runs are on the server that MLFLOW_TRACKING_URI names.")
        webbrowser.open(uri)
        return
    port = port or 5000
    require_free_port(port)
    _stop_cleanly_on_signals()
    page = runs_page(project)
    with ui(project, port):
        _hold_open("MLflow", port, page)


def _stop_cleanly_on_signals() -> None:
    """Make a closed terminal or a `kill` stop the servers too, as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def _hold_open(
    name: str, port: int, page: str = "", meanwhile: Callable[[], None] = lambda: None
) -> None:
    """Open the page in a browser, and call `meanwhile` each second until Ctrl-C."""
    url = f"http://{LOOPBACK}:{port}{page}"
    with console.NoProgress(), contextlib.suppress(KeyboardInterrupt):
        console.say(f"{name} is at {url} - press Ctrl-C to stop it.")
        webbrowser.open(url)
        while True:
            time.sleep(1)
            meanwhile()
