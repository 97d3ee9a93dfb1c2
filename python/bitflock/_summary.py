"""What a run returns."""

import json
from pathlib import Path
from typing import Any


class Summary(dict[str, Any]):
    """A run's summary.json. It also stands for the run's folder, and as a model for its result."""

    def __init__(self, figures: dict[str, Any], out: Path) -> None:
        super().__init__(figures)
        self.out = out

    @property
    def model(self) -> Path:
        return self.out / "model.onnx"

    def __fspath__(self) -> str:
        return str(self.out)


def read_summary(out: Path) -> Summary:
    return Summary(json.loads((out / "summary.json").read_bytes()), out)
