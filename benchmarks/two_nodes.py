"""Runs the whole pipeline on a two-node Ray cluster with S3, and kills and replaces one node.

    python benchmarks/two_nodes.py WORK

It needs Linux with user namespaces, `ip` from iproute2, and SeaweedFS's `weed` on PATH, and does
not need root. Each node has a network namespace of its own, and an empty folder in place of the
projects. Nothing in there can reach another machine, and all of it ends with this program.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from killing import ENVIRONMENT, Repro, differences, small_project
from pyarrow import fs

import yoloforge
from yoloforge.project import scaffold
from yoloforge.utils import console
from yoloforge.utils.processes import run_program

S3 = "10.9.0.1"
HEAD = "10.9.0.2"
SECRETS = {name: secrets.token_hex(20) for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")}
SETTINGS = SECRETS | {
    "AWS_ACCESS_KEY_ID": "yoloforge",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://{S3}:8333",
    "AWS_REGION": "us-east-1",
}
CLUSTER = {"cluster.address": f"{HEAD}:6379", "cluster.storage": "s3://bucket/yoloforge"}
ISOLATED = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
AT_HEAD = ["nsenter", f"--net=/run/netns/{HEAD}"]


def main() -> None:
    if os.getpid() != 1:
        command = [*ISOLATED, "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe("unshare", command, ENVIRONMENT)
    os.environ.update(SETTINGS)
    work = Path(sys.argv[1]).resolve()
    work.mkdir(parents=True)
    shell("mount -t tmpfs none /run; mkdir -p /tmp/ray; mount -t tmpfs none /tmp/ray")
    shell("ip link set lo up; ip link add lan type bridge; ip link set lan up")
    shell(f"ip address add {S3}/24 dev lan")

    console.say("Running the pipeline on this machine alone, to compare with.")
    alone, project = (
        small_project(work / "projects" / name, train={"workers": 2}) for name in ("alone", "both")
    )
    Repro(alone).finish()
    start_s3(work)
    start_node(work, HEAD)
    other = start_node(work, "10.9.0.3")
    for folder in (alone, project):
        change(folder, CLUSTER)
    again = on_cluster(alone)
    again.finish()
    check(again.output.count("Running stage") == 1, "Naming a cluster reruns nothing")

    run = on_cluster(project)
    for stage, address in (("search", "10.9.0.4"), ("train", "10.9.0.5")):
        run.wait_until(lambda stage=stage: stage in run.stages and has_checkpoint())
        other.kill()
        check(run.stages[-1] == stage, f"A node is killed in {stage}, after a checkpoint")
        other = start_node(work, address)
    run.finish()
    check("going on from the last checkpoint" in run.output, "Training notices")
    differing = differences(project, alone)
    check(not differing, f"The run ends by itself, with the lone machine's bytes {differing or ''}")
    fetched = [len(list(cache.rglob("files/*"))) for cache in work.glob("10.9.0.[25]")]
    check(fetched == [4, 4], "Each node holds the two label files and the two shards")

    change(project, {"train.workers": 4})
    check_refusal(project, "each needs a CPU and the cluster has 2")
    change(project, {"train.workers": 2, "train.epochs": 3})
    package = shutil.copytree(Path(yoloforge.__file__).parent, work / "other/yoloforge")
    (package / "newer.py").write_text('"""Another version."""\n')
    start_node(work, "10.9.0.6", PYTHONPATH=str(package.parent))
    check_refusal(project, "10.9.0.6 has yoloforge")

    patterns = [part for secret in SECRETS.values() for part in ("-e", secret)]
    grep = subprocess.run(["grep", "-rlF", "-D", "skip", *patterns, work, "/tmp/ray"])
    check(grep.returncode == 1, "No secret is in a project, a log or the storage")


def shell(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


def check(holds: bool, claim: str) -> None:
    console.say(f"{'yes' if holds else 'NO '}  {claim}")
    if not holds:
        sys.exit(1)


def change(project: Path, settings: dict) -> None:
    file = project / "params.yaml"
    file.write_text(scaffold.params_with(settings, file)[0])


def on_cluster(project: Path) -> Repro:
    return Repro(project, AT_HEAD, dict(os.environ))


def check_refusal(project: Path, words: str) -> None:
    began = time.monotonic()
    run = on_cluster(project)
    failed = run.end() != 0 and "Traceback" not in run.output
    line = next((line.strip() for line in run.output.splitlines() if words in line), run.output)
    check(failed and words in line, f"Refused {time.monotonic() - began:.0f} s in: {line}")


def bucket() -> fs.FileSystem:
    endpoint, region = SETTINGS["AWS_ENDPOINT_URL"], SETTINGS["AWS_REGION"]
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, allow_bucket_creation=True)


def has_checkpoint() -> bool:
    selector = fs.FileSelector("bucket/yoloforge/checkpoints", allow_not_found=True, recursive=True)
    return any(entry.extension == "safetensors" for entry in bucket().get_file_info(selector))


def start_s3(work: Path) -> None:
    folder = work / "s3"
    folder.mkdir()
    options = [f"-dir={folder}", f"-ip={S3}", "-master.telemetry=false", "-volume.max=100"]
    with (work / "s3.log").open("w") as log:
        command = ["weed", "server", "-s3", "-master.volumeSizeLimitMB=64", *options]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    while server.poll() is None and socket.socket().connect_ex((S3, 8333)):
        time.sleep(0.5)
    bucket().create_dir("bucket")


def start_node(work: Path, address: str, **settings: str) -> subprocess.Popen:
    """Start a one-core node, and return its process.

    Killing that process kills the whole node, unless it is the head.
    """
    cable = f"to{address.rpartition('.')[2]}"
    inside = ["nsenter", f"--net=/run/netns/{address}"]
    shell(
        f"ip netns add {address}; ip link add {cable} type veth peer name eth0 netns {address};"
        f"ip link set {cable} master lan up; {' '.join(inside)} sh -ec"
        f" 'ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up'"
    )
    node = f"exec yoloforge node --cpus 1 --ip {address}"
    if address == HEAD:  # the driver must find the head's Ray among the processes, and in /tmp/ray
        isolation = ["unshare", "--mount"]
        script = node
    else:
        isolation = ISOLATED
        script = f"mount -t tmpfs none /tmp/ray; {node} --join {HEAD}:6379"
    command = [*inside, *isolation, "sh", "-ec", f'mount -t tmpfs none "$0"; {script}']
    env = os.environ | settings | {"XDG_CACHE_HOME": str(work / address)}
    log = work / f"{address}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, work / "projects"], cwd="/", env=env, stdout=file, stderr=file
        )
    while "Ctrl-C" not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.2)
    return process


if __name__ == "__main__":
    run_program(main)
