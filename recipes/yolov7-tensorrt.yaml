# Quantizes YOLOv7 for TensorRT by layer-wise distillation. Labels serve only for scoring.
#   bitflock run recipes/yolov7-tensorrt.yaml --model yolov7.onnx --data coco --out run
# Export the model with --grid and without --end2end, so that it ends in decoded boxes.
stages: [qat]
data.normalize: unit
quant:
  target: tensorrt
  images: 256
train:
  steps: 2000
  batch: 10
  layerwise: 1
