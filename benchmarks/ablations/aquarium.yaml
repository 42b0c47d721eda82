# The ablations of docs/ablations.md on Aquarium. That page has the commands.
seeds: 3
variants:
  pretrained backbone: {model.backbone: mobilenetv4_conv_small.e2400_r224_in1k}
  classifier pretraining: {pretrain.epochs: 5}
