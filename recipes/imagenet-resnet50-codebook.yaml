# ResNet-50 in 5.09 MB, fine-tuned on all of ImageNet for as long as the papers do.
# NOT YET RUN IN FULL. With codebook.blocks=large it takes 3.19 MB.
#   bitflock run recipes/imagenet-resnet50-codebook.yaml --data imagenet --out run --workers 8
inputs:
  model: hf:timm/resnet50.a1_in1k
stages: [codebook]
data.normalize: imagenet
codebook:
  iterations: 1000
  images: 1024
train:
  epochs: 9
  batch: 128
  lr: 0.001
