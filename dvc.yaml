# yoloforge writes its own stages here, and `yoloforge upgrade` keeps them up to date around yours.
# DVC cannot follow imports, so `fingerprint` hashes the code that each stage runs, and each stage
# depends on its own hash. Only `evaluate` and `inspect` depend on the test split.
stages:
  fingerprint:
    meta:
      yoloforge_template: 2
    cmd: python pipeline/fingerprint.py
    always_changed: true
    outs:
      - build/fingerprints:
          persist: true

  start:
    cmd: python pipeline/start.py
    deps:
      - pipeline/start.py
      - build/fingerprints/start.json
      - build/fingerprints/weights.json
    params:
      - model
      - train.freeze
      - search.trials
      - search.depth
      - search.width
      - search.compound_steps
    outs:
      - build/start

  ingest:
    cmd: python pipeline/ingest.py
    deps:
      - pipeline/ingest.py
      - build/fingerprints/ingest.json
      - build/fingerprints/data.json
      - build/fingerprints/fixes.json
      - ${data.source}
    params:
      - data
      - model.resolution
    outs:
      - build/dataset:
          persist: true
      - reports/audit.json:
          persist: true

  anchors:
    cmd: python pipeline/anchors.py
    deps:
      - pipeline/anchors.py
      - build/fingerprints/anchors.json
      - build/start
      - build/dataset/train.json
    params:
      - seed
      - model.name
      - model.anchor_free
      - anchors
    outs:
      - build/anchors.json
      - reports/anchors.png

  search:
    cmd: python pipeline/search.py
    deps:
      - pipeline/search.py
      - build/fingerprints/search.json
      - build/fingerprints/adopted.json
      - build/dataset/train.json
      - build/dataset/train
      - build/dataset/val.json
      - build/dataset/val
      - build/start
      - build/anchors.json
    params:
      - seed
      - model
      - anchors
      - search
      - train.accumulate
      - train.augment
      - train.batch
      - train.final_lr_factor
      - train.freeze
      - train.loss
      - train.lr
      - train.momentum
      - train.optimiser
      - train.pretrained_lr_factor
      - train.schedule
      - train.speed
      - train.weight_decay
    outs:
      - build/search
      - reports/search.csv

  pretrain:
    cmd: python pipeline/pretrain.py
    deps:
      - pipeline/pretrain.py
      - build/fingerprints/pretrain.json
      - build/fingerprints/pretrain_data.json
      - build/dataset/train.json
      - build/dataset/train
      - build/start
      - build/search/best.json
    params:
      - seed
      - model
      - pretrain
      - train.weight_decay
      - train.pretrained_lr_factor
      - train.augment.flip
    outs:
      - build/pretrain

  train:
    cmd: python pipeline/train.py
    deps:
      - pipeline/train.py
      - build/fingerprints/train.json
      - build/dataset/train.json
      - build/dataset/train
      - build/dataset/val.json
      - build/dataset/val
      - build/start
      - build/anchors.json
      - build/search
      - build/pretrain
    params:
      - seed
      - model
      - train
    outs:
      - build/train/weights.safetensors
      - build/train/run.json
      - reports/training.csv
      - reports/validation.csv
      - reports/batch.jpg

  export:
    cmd: python pipeline/export.py
    deps:
      - pipeline/export.py
      - build/fingerprints/export.json
      - build/dataset/train.json
      - build/dataset/train
      - build/dataset/val.json
      - build/dataset/val
      - build/train/weights.safetensors
      - build/train/run.json
    params:
      - export
    outs:
      - build/export/model.safetensors
      - build/export/model.onnx
      - build/export/model.dynamic.onnx
      - build/export/card.json
      - build/export/scores.json
      - build/int8
      - reports/latency.json

  evaluate:
    cmd: python pipeline/evaluate.py
    deps:
      - pipeline/evaluate.py
      - build/fingerprints/evaluate.json
      - build/dataset
      - build/train/run.json
      - build/export/model.safetensors
      - build/export/model.onnx
      - build/export/scores.json
    params:
      - evaluate
    outs:
      - reports/resolutions.json
      - reports/predictions/val.json
      - reports/predictions/test.json
      - reports/plots/class_ap.json
      - reports/plots/precision_recall.json
      - reports/class_metrics.json
      - reports/metrics.json:
          cache: false

  folds:
    cmd: python pipeline/folds.py
    deps:
      - pipeline/folds.py
      - build/fingerprints/folds.json
      - build/dataset/train.json
      - build/dataset/train
      - build/start
      - build/anchors.json
      - build/search/best.json
    params:
      - seed
      - model
      - train
      - inspect.folds
    outs:
      - build/folds/train.json

  inspect:
    cmd: python pipeline/inspect_errors.py
    deps:
      - pipeline/inspect_errors.py
      - build/fingerprints/inspect.json
      - build/dataset
      - build/anchors.json
      - build/search
      - build/pretrain/phases.json
      - build/train/run.json
      - build/export/card.json
      - build/export/scores.json
      - build/folds/train.json
      - reports/audit.json
      - reports/anchors.png
      - reports/training.csv
      - reports/batch.jpg
      - reports/latency.json
      - reports/predictions/val.json
      - reports/predictions/test.json
      - reports/metrics.json
      - reports/class_metrics.json
      - reports/resolutions.json
    params:
      - inspect
    outs:
      - reports/errors.json
      - reports/report.html

metrics:
  - reports/metrics.json
  - reports/class_metrics.json

plots:
  - Val AP:
      x: epoch
      y:
        reports/validation.csv: [val_ap, val_ap50]
      y_label: score
  - Training loss:
      x: epoch
      y:
        reports/training.csv: [box_loss, objectness_loss, class_loss]
      y_label: loss
  - Test AP by class:
      template: bar_horizontal
      x: ap
      y:
        reports/plots/class_ap.json: class
  - Test precision and recall at IoU 0.5:
      x: recall
      y:
        reports/plots/precision_recall.json: precision
  - reports/anchors.png
  - reports/batch.jpg
