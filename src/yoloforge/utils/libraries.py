"""Keeps the libraries from calling home or listening beyond loopback."""

import os
import warnings

SETTINGS = {
    "DVC_NO_ANALYTICS": "1",
    "FIFTYONE_DEFAULT_APP_ADDRESS": "127.0.0.1",
    "FIFTYONE_DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "OPENCV_FFMPEG_LOGLEVEL": "-8",  # OpenCV would report a bad file too, but without its name
    "OPENCV_LOG_LEVEL": "ERROR",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, selects loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
}


def configure_libraries() -> None:
    """Apply each of `SETTINGS` that the user has not set.

    A library reads them as it loads, so this runs once, when the package is imported.
    Ray and torch.distributed need more than a setting: see `yoloforge.integrations.ray`.
    """
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    # Pillow warns of odd metadata, and of images that are large but within its limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")
