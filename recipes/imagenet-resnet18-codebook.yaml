# ResNet-18 in 1.54 MB, fine-tuned on all of ImageNet for as long as the papers do.
# NOT YET RUN IN FULL. With codebook.blocks=large it takes 1.03 MB.
#   bitflock run recipes/imagenet-resnet18-codebook.yaml --data imagenet --out run --workers 8
inputs:
  model: hf:timm/resnet18.a1_in1k
stages: [codebook]
data.normalize: imagenet
codebook:
  iterations: 1000
  images: 1024
train:
  epochs: 9
  batch: 128
  lr: 0.001
