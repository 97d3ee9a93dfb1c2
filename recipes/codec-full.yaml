# A schedule as long as that of CompressAI's published models.
# NOT YET RUN IN FULL. Give a large set of clean photographs, such as Vimeo-90K's frames.
#   bitflock run recipes/codec-full.yaml --data photos --out run --model zoo:mbt2018 codec.quality=5
inputs:
  model: zoo:mbt2018-mean
stages: [train]
codec.quality: 3
train:
  steps: 5000000
  batch: 16
  lr: 0.0001
  warmup: 0
  schedule: plateau
  judge_steps: 5000
  patience: 10
  stop_patience: 21
  keep: best
