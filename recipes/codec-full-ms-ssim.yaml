# Fine-tunes a codec from codec-full.yaml for MS-SSIM. NOT YET RUN IN FULL.
#   bitflock run recipes/codec-full-ms-ssim.yaml --model mse/model.onnx --data photos --out run
stages: [train]
codec:
  metric: ms-ssim
  quality: 3
train:
  steps: 1000000
  batch: 16
  lr: 0.0001
  schedule: plateau
  judge_steps: 5000
  stop_patience: 21
  keep: best
