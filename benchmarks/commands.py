"""The environments in which benchmarks and tests run commands: today's code, or the release's."""

import os
import subprocess
import sys
from pathlib import Path

from yoloforge.utils.libraries import SETTINGS

REPOSITORY = Path(__file__).resolve().parents[1]
RELEASE = "b4dd202"
_ONLY_FOR_THE_RELEASE = ("hotcoco==1.3.0", "onnx-ir==1.2.0", "onnxscript==0.7.2")

# With this set, no named start is downloaded, by this process or by those that it starts.
os.environ.setdefault("YOLOFORGE_WEIGHTS", str(REPOSITORY.parent / "shared/weights"))

ENVIRONMENT = (
    SETTINGS | os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
)


def released(folder: Path) -> dict[str, str]:
    """Unpack release 0.1.0 in a folder, and return the variables with which commands run it."""
    source = folder / "src"
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    subprocess.run([*pip, "--target", source, *_ONLY_FOR_THE_RELEASE], check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-qq", source], check=True)
    return {"PYTHONPATH": str(source)}
