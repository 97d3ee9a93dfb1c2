# Trains YOLOv3 from scratch on overhead imagery, by chips at full resolution.
#   bitflock run recipes/xview.yaml --data xview --out run --workers 4
# The folder holds xView_train.geojson and train_images/. A tenth of the images is held out.
inputs:
  model: zoo:yolov3
stages: [train]
data:
  size: 608
  augment: [affine, turn, flip, vflip, color]
  scale: 0.3
  rotation: 20
  shear: 3
detect:
  tile: 608
  max_boxes: 1000  # a tile of a car park
train:
  epochs: 30  # each has as many chips as the images have tiles
  batch: 16
  lr: 0.002
  sampling: balanced
