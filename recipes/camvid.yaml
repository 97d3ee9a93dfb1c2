# Trains a segmenter on CamVid's 11 classes, and quantizes it for TI's accelerators.
#   bitflock run recipes/camvid.yaml --data camvid --out run
# The encoder's weights, 47 MB, are downloaded once.
inputs:
  model: zoo:deeplabv3lite
zoo.weights: hf:timm/resnet18.a1_in1k
data.ignore: [11]
quant.target: tidl
train.batch: 8
stages:
  - train:
      train.epochs: 10
      dense.class_balance: 0.3
  - calibrate:
      quant.images: 64
  - qat:
      train.steps: 60
  - eval
