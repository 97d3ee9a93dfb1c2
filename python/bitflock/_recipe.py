"""What a finished run's recipe.yaml says about how its result was scored."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bitflock._words import Value

# They chose how the model was made, and eval would act on them. It passes over the others.
SPENT = ("train.head", "train.teacher", "train.distill", "zoo.", "data.normalize")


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
    kept = {key: value for key, value in settings.items() if not key.startswith(SPENT)}
    return Scoring(inputs["data"], kept, original)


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
    if all(name == "eval" for name in stages[trained:]):
        return None
    return str(run / f"stages/{trained}-train.onnx") if trained else source
