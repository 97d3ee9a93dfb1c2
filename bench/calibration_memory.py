"""Checks that calibration's peak memory does not grow with the number of images."""

import sys
import tempfile
from pathlib import Path

from ours import measure
from workloads import RESNET20

FEW, MANY = 512, 8192
MOST_GROWTH = 0.10


def peak_megabytes(model: Path, data: Path, calibrator: str, images: int) -> float:
    words = ["calibrate", str(model), "--data", str(data), "--out", str(model.parent / "run")]
    settings = ["eval.images=0", f"quant.calibrator={calibrator}", f"quant.images={images}"]
    return measure([*words, "--force", *settings]).mebibytes


def main() -> int:
    growths = []
    with tempfile.TemporaryDirectory() as folder:
        model = RESNET20.export(Path(folder) / "model.onnx")
        data = RESNET20.write_images(Path(folder) / "data", MANY)
        print(f"peak memory of calibrating resnet20 on {FEW} and on {MANY} images")
        for calibrator in ("max", "percentile", "entropy", "mse"):
            few, many = (peak_megabytes(model, data, calibrator, count) for count in (FEW, MANY))
            growths.append(many / few - 1)
            print(
                f"  {calibrator:11} {few:.0f} MiB, {many:.0f} MiB: {growths[-1]:+.1%}", flush=True
            )
    return 0 if max(growths) <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
