# Every setting of the pipeline. After a change, `dvc repro` reruns only what depends on it.
seed: 0

data:
  source: data/demo.yaml  # a dataset's folder or zip archive, or its label file
  images: null            # the images' folder, if they are not with the labels
  format: null            # coco, yolo, voc, cvat, labelme, label-studio or csv; null recognises it
  classes: null           # to rename, merge or leave out, as in {puppy: dog, pram: null}; "*" is all others
  group: null             # images that this matches alike stay in one split, as with '^(clip\d+)_'

model:
  name: yolov7-tiny       # or yolov7, -x, -w6, -e6, -d6, -e6e; yolov2; yolox-nano, -tiny, -s, -m
  weights: null           # to fine-tune from: a file, or a COCO start by its model's name
  backbone: null          # a pretrained timm model, in place of the model's own backbone
  depth: 1.0              # depth, width and compound are factors: 1 is the published model
  width: 0.25
  compound: 1.0           # depth, with the widths between blocks following it
  resolution: 160         # image size, the longer side: a multiple of 32 px, or of 64 for -w6 and up
  aux: false              # auxiliary heads, which only training pays for
  partial_aux: true       # with E-ELAN, they read one of its two groups
  anchor_free: false
  e_elan: null            # for this and the next two, null is as published
  implicit: null
  rep_conv: null          # nowhere, heads or everywhere

anchors:
  method: null            # stock, k-means or refined; null refines, unless model.weights has its own
  generations: 1000       # of genetic refinement (auto-anchor)

search:
  trials: 8               # the first is `model` as it stands; 0 switches search off
  epochs: 6               # for the trials that reach the last round
  depth: [0.5, 1.0]
  width: [0.125, 0.25, 0.375]
  resolution: [128, 160]
  compound_steps: []      # in place of those three lists: scales all three together, as in [-2, -1, 1]
  others: null            # as in {train.lr: {from: 0.004, to: 0.03}, model.aux: [false, true]}
  max_gflops: 0.1         # this and the next two are budgets for the exported model; null for none
  max_parameters: null
  max_latency_ms: null    # for one image, measured on this machine
  latency_on: cpu         # or gpu
  trials_per_gpu: 1

pretrain:
  epochs: 0               # of training the backbone as a classifier; 0 switches that off
  source: null            # a folder of images for each class; null crops the training boxes
  resolution: 64
  high_resolution_epochs: 1  # which follow, at twice the resolution
  batch: 32
  lr: 0.008               # the peak learning rate

train:
  epochs: 20
  batch: 16               # the global batch size, over all workers
  workers: 1              # data-parallel processes (DDP), with a GPU each if there are any
  accumulate: 1           # gradient accumulation: each worker's passes in a step, to need less memory
  sync_norm: false        # SyncBatchNorm: batch norm over all workers' images
  val_every: 4            # epochs between validations
  patience: null          # early stopping: epochs to wait for a better val AP; null never stops
  optimiser: muon         # or sgd
  lr: 0.016               # the peak learning rate
  momentum: 0.9
  schedule: linear        # the learning rate schedule; or that of a paper: yolov7 or yolov2
  final_lr_factor: 0.0    # the fraction of lr at which the schedule ends
  weight_decay: 0.08
  pretrained_lr_factor: 0.0625  # on the learning rate of what model.weights or model.backbone brings
  freeze: []              # parts that keep their weights, as in [backbone, batch_norm]
  augment:
    mosaic: 1.0           # mosaic, mixup and flip are probabilities
    mixup: 0.0
    flip: 0.5             # horizontal; use 0 if left and right are different classes
    zoom: 0.25            # scale jitter. This and the next four are the most by which a sample changes
    shift: 0.1            # translate, as a fraction of the side
    hue: 0.015            # this and the next two are HSV jitter
    saturation: 0.25
    brightness: 0.2
    multi_scale: 0.0      # every ten steps, a new input size within this fraction of the resolution
    first_size: 0.6       # progressive resizing: the input starts at this fraction of the resolution
    plain_ending: 0.3     # close-mosaic: this last fraction of the run has no mosaic, mixup or zoom
    max_boxes: null       # in one sample; null sizes it from the data
  loss:
    assigner: null        # null is the head's own. With anchors: simota, simota-shared, static or
                          # best-anchor. Anchor-free: task-aligned, fcos or atss. YOLOX: simota-points
    per_level: false      # true averages each level apart, as the YOLOv7 release does
    box: null             # for these three gains (loss weights) too, null is the head's own
    objectness: null
    classes: null
    aux: 0.25
    label_smoothing: 0.0
  speed:
    mixed_precision: false  # AMP: bfloat16 in the layers, where the device has it
    compile: false        # torch.compile, which takes minutes to start
    cuda_graphs: true     # with one worker on a GPU
    deterministic: true   # false lets a GPU use kernels that do not repeat to the bit

export:
  opset: 18
  rectangle: true         # rectangular inference: the input has the training images' proportions
  nms: false              # true puts NMS in the ONNX files, as one more output of finished detections
  int8: false             # true also writes model.int8.onnx, by post-training quantisation
  int8_max_loss: 0.01     # of val AP, past which the stage fails

evaluate:
  resolutions: []         # further input sizes to score the model at

inspect:
  confidence: null        # the error analysis's confidence threshold; null is the best F1 on val
  folds: 0                # cross-validation: 3 trains three more models, to find suspect labels in train

cluster:                  # changing these reruns nothing
  address: null           # the head of a Ray cluster, as in 10.0.0.1:6379; null is this machine alone
  storage: null           # with it: a folder that all nodes see, or s3://bucket/folder
  checkpoint_seconds: 30  # or more, where saving would take over 5% of the time
