#!/usr/bin/env bash
# Trains a small model on Fashion-MNIST, quantizes it on 1 and on 2 workers, and compares the bytes.
set -euo pipefail
cd "$(dirname "$0")/.."

data=/usr/share/datasets/fashion-mnist
out=build/demo

run() {
  printf '\n$ %s\n' "$*"
  "$@"
}

run build/bitflock train zoo:resnet20 --data $data --out $out/float --force \
  train.steps=200 'data.augment=[]' eval.images=2000
for workers in 1 2; do
  run build/bitflock qat $out/float/model.onnx --data $data --out $out/int8-on-$workers --force \
    --workers $workers train.steps=40 eval.images=2000
done
run sha256sum $out/int8-on-{1,2}/model.onnx
cmp $out/int8-on-{1,2}/model.onnx
printf '\nThe two int8 models are the same, byte for byte.\n'
