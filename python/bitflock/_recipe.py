"""What a finished run's recipe.yaml says about how its result was scored."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bitflock._words import Value

COMPRESSING = ("calibrate", "qat", "codebook")
# Groups and settings that eval refuses, as they have no effect there, and the exceptions.
UNUSED = (
    "train.",
    "quant.",
    "codebook.",
    "codec.",
    "zoo.",
    "dense.",
    "detect.write",
    "detect.fit_anchors",
    "data.normalize",  # its numbers are there too
    "data.augment",
    "data.scale",
    "data.rotation",
    "data.shear",
)
USED = ("train.batch", "train.slice", "train.gradients", "quant.arithmetic", "dense.heads")
OF_TASK = {"detect": ("detect.",), "dense": ("dense.", "data.ignore", "data.depth_scale")}


@dataclass
class Scoring:
    data: str
    settings: dict[str, Value]  # for `bitflock eval`
    original: str | None  # the float model that the result was compared with


def read_scoring(run: Path) -> Scoring:
    recipe = yaml.safe_load((run / "recipe.yaml").read_bytes())
    del recipe["format"]
    inputs = dotted(recipe.pop("inputs"))
    stages: list[dict[str, Any]] = [
        {stage: {}} if isinstance(stage, str) else stage for stage in recipe.pop("stages")
    ]
    names = [name for stage in stages for name in stage]
    settings = dotted(recipe) | dotted(stages[-1][names[-1]])
    teacher = settings.get("train.teacher")
    weights = settings.get("zoo.weights")
    source = weights if weights and inputs["model"].startswith("zoo:") else inputs["model"]
    original = None if names[-1] == "train" else teacher or last_float_model(run, names, source)
    return Scoring(inputs["data"], for_eval(settings), original)


def for_eval(settings: dict[str, Any]) -> dict[str, Value]:
    tasks = [task for task in OF_TASK if settings["task"] not in (task, "distill")]
    foreign = tuple(start for task in tasks for start in OF_TASK[task])
    return {
        key: value
        for key, value in settings.items()
        if (key in USED or not key.startswith(UNUSED)) and not key.startswith(foreign)
    }


def dotted(nested: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in dotted(value).items()}
        else:
            flat[key] = os.fsdecode(value) if isinstance(value, bytes) else value
    return flat


def last_float_model(run: Path, stages: list[str], source: str) -> str | None:
    trained = max((i + 1 for i, name in enumerate(stages) if name == "train"), default=0)
    if not any(name in COMPRESSING for name in stages[trained:]):
        return None
    return str(run / f"stages/{trained}-train.onnx") if trained else source
