# The ablations of docs/ablations.md on BCCD. That page has the commands.
seeds: 3
variants:
  simota-shared: {train.loss.assigner: simota-shared}
  static: {train.loss.assigner: static}
  best-anchor: {train.loss.assigner: best-anchor}
  anchor-free, task-aligned: {model.anchor_free: true, train.loss.assigner: task-aligned}
  anchor-free, FCOS: {model.anchor_free: true, train.loss.assigner: fcos}
  anchor-free, ATSS: {model.anchor_free: true, train.loss.assigner: atss}
  YOLOv2: {model.name: yolov2}
  pretrained backbone: {model.backbone: mobilenetv4_conv_small.e2400_r224_in1k}
  classifier pretraining: {pretrain.epochs: 5}
  multi-scale: {train.augment.multi_scale: 0.34}
  no mosaic: {train.augment.mosaic: 0}
  stock anchors: {anchors.method: stock}
  k-means anchors: {anchors.method: k-means}
  RepConv before the heads: {model.rep_conv: heads}
  RepConv everywhere: {model.rep_conv: everywhere}
  no implicit knowledge: {model.implicit: false}
  aux heads: {model.aux: true}
  one input size: {train.augment.first_size: 1}
