"""Scores a run's file in ONNX Runtime, with the program's own readers and metrics."""

import json
from typing import Any, TypedDict

from bitflock._process import execute
from bitflock._words import AnyPath, Settings, flag_words, path_word, setting_words


class Verification(TypedDict):
    reported: dict[str, Any]
    onnxruntime: dict[str, Any]


def verify(
    run: AnyPath, *, data: AnyPath | None = None, settings: Settings | None = None
) -> Verification:
    """Returns the run's metrics, and those of its model.onnx in ONNX Runtime on the same images.

    `data` says where the images are now, and `settings` replace those of the run's last stage.
    """
    flags = flag_words({"data": path_word(data) if data else None, "device": "cpu"})
    words = setting_words({**(settings or {}), "quant.target": "onnxruntime"})
    figures = json.loads(execute(["verify", path_word(run), "--json", *flags, *words]))
    return {"reported": figures["reported"], "onnxruntime": figures["metrics"]}
