# A Ray cluster, MLflow, MongoDB and FiftyOne on one host. docs/cluster.md has the commands.
name: yoloforge

x-yoloforge: &yoloforge
  image: yoloforge
  pull_policy: never
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      UID: ${HOST_UID:-1000}
  init: true

x-node: &node
  <<: *yoloforge
  shm_size: 1gb
  restart: on-failure

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret, such as openssl rand -hex 32 gives}

x-project: &project
  type: bind
  source: ${PROJECT:?set it to the absolute path of a project or an empty folder}
  target: /work

services:
  head:
    <<: *node
    command: [yoloforge, node, --cpus, "0"]
    environment:
      <<: *ray
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_EXPERIMENT_NAME: ${PROJECT}
      FIFTYONE_DATABASE_URI: mongodb://mongo:27017
    volumes: [*project, "storage:/storage"]

  worker:
    <<: *node
    command: [yoloforge, node, --join, "head:6379", --cpus, "${WORKER_CPUS:-2}"]
    environment: *ray
    volumes: ["storage:/storage", "cache:/home/forge/.cache"]
    depends_on: [head]
    deploy:
      replicas: ${WORKERS:-2}

  mlflow:
    <<: *yoloforge
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --workers=1
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --backend-store-uri=sqlite:////mlflow/mlflow.db
      - --artifacts-destination=/mlflow/artifacts
    environment:
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: ["mlflow:/mlflow"]
    ports: ["127.0.0.1:5000:5000"]

  mongo:
    image: mongo:8
    volumes: ["mongo:/data/db"]

  fiftyone:
    <<: *yoloforge
    profiles: [view]
    command: [yoloforge, view]
    environment:
      FIFTYONE_DATABASE_URI: mongodb://mongo:27017
      FIFTYONE_DEFAULT_APP_ADDRESS: 0.0.0.0
    volumes: [*project]
    ports: ["127.0.0.1:5151:5151"]
    depends_on: [mongo]

volumes:
  cache:
  mlflow:
  mongo:
  storage:
