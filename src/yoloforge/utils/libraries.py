"""Settings that stop the libraries from calling home or listening beyond loopback.

Each library reads them as it loads, so the package sets them when it is first imported.
Ray and torch.distributed need more than a setting: see `yoloforge.cluster`.
"""

import os

SETTINGS = {
    "DVC_NO_ANALYTICS": "1",
    "FIFTYONE_DEFAULT_APP_ADDRESS": "127.0.0.1",
    "FIFTYONE_DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, selects loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
}


def keep_libraries_offline() -> None:
    """Applies each setting that the user has not made themselves."""
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
