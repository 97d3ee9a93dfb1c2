# Fine-tunes a COCO detector on blood cells, and quantizes it.
#   bitflock run recipes/bccd.yaml --model yolo-fastest-1.1.cfg --data bccd --out run
# Cells have no up or down.
data.augment: [mosaic, affine, flip, vflip, color]
stages:
  - train:
      train.epochs: 40
  - qat
