# For CPUs and CUDA alike: PyTorch brings its own CUDA libraries, and a GPU needs only the host's driver.
#   docker build -f docker/Dockerfile -t yoloforge .
FROM python:3.11-slim-bookworm

# g++ is for train.speed.compile. Neither is pinned, since Debian withdraws older builds.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git \
    && rm -rf /var/lib/apt/lists/*

# Dependencies first, so that a change of the code does not install them again.
COPY constraints.txt /opt/yoloforge/
RUN pip install --no-cache-dir --no-deps --requirement /opt/yoloforge/constraints.txt
COPY . /opt/yoloforge/
RUN pip install --no-cache-dir --no-deps /opt/yoloforge

# A new volume takes the owner of the folder that it is mounted on.
ARG UID=1000
RUN useradd --no-log-init --create-home --uid "$UID" forge \
    && install -d -o forge /work /storage /mlflow /home/forge/.cache
USER $UID
WORKDIR /work
CMD ["yoloforge", "--help"]
