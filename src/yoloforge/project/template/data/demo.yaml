# The demo dataset: scenes of shapes, drawn from this seed. Nothing is downloaded.
yoloforge_demo: 1
seed: 0
images:
  train: 800
  val: 120
  test: 160
