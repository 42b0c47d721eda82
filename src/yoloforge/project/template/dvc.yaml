# yoloforge writes its own stages here, and `yoloforge upgrade` keeps them up to date around yours.
# DVC cannot follow imports, so `fingerprint` hashes the code that each stage runs, and each stage
# depends on its own hash. Only `evaluate` and `inspect` depend on the test split.
stages:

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
