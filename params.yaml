# Every setting of the pipeline. After a change, `dvc repro` reruns only what depends on it.
seed: 0

data:
  source: data/demo.yaml  # a dataset's folder, or its label file
  images: null            # the images' folder, if they are not with the labels
  format: null            # coco, yolo or voc; null recognises it

model:
  name: yolov7-tiny       # or yolov7
  depth: 1.0              # depth and width are factors: 1 is the published model
  width: 0.25
  resolution: 160         # the input's side in pixels, a multiple of 32
  aux: true               # auxiliary heads, which only training pays for

anchors:
  generations: 1000       # of genetic refinement; 0 keeps the k-means anchors

search:
  trials: 4               # the shape under `model` is the first; 0 switches search off
  epochs: 4               # for the trials that reach the last round
  depth: [0.5, 1.0]
  width: [0.125, 0.25, 0.375]
  resolution: [128, 160]
  max_gflops: 0.1         # null for no budget

train:
  epochs: 20
  batch: 16               # over all workers
  workers: 1              # processes under DDP, with a GPU each if there are any
  lr: 0.008
  weight_decay: 0.05
  augment:
    mosaic: 1.0           # mosaic, mixup and flip are probabilities
    mixup: 0.05
    flip: 0.5             # left to right; use 0 if left and right are different classes
    zoom: 0.4             # this and the next four are the most by which a sample changes
    shift: 0.1
    hue: 0.015
    saturation: 0.5
    brightness: 0.3
    plain_ending: 0.25    # the last share of the run has no mosaic, mixup or zoom
    max_boxes: null       # in one sample; null sizes it from the data
  loss:
    assigner: simota      # or simota-shared, as in the YOLOv7 release, or static
    per_level: false      # true averages each level's positives apart, as the release does
    box: 0.1
    objectness: 1.0
    classes: 0.5
    aux: 0.25
    label_smoothing: 0.0

export:
  opset: 18

inspect:
  confidence: 0.25        # fainter detections get no verdict
