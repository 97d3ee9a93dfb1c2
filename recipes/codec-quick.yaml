# Trains a small codec that beats JPEG, in under half an hour on two cores.
#   bitflock run recipes/codec-quick.yaml --data photos --out run
inputs:
  model: zoo:mbt2018-mean
codec:
  widths: [48, 64]
  lambda: 0.0078
data.size: 128
eval.images: 100
stages:
  - train:
      train: {steps: 22000, batch: 4, slice: 2, lr: 0.0015}
  - train:  # larger crops look more like whole images to the hyperprior
      seed: 1
      data.size: 192
      train: {steps: 4000, batch: 4, slice: 2, lr: 0.0005}
