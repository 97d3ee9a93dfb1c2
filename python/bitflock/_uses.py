"""The commands that use a model or a run, and change neither."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitflock._models import Model, named
from bitflock._options import (
    ModelOptions,
    Options,
    PredictOptions,
    Unpack,
    WriteOptions,
    option_words,
    require_known,
)
from bitflock._process import execute
from bitflock._words import AnyPath, path_word


def eval(model: Model, data: AnyPath, **options: Unpack[ModelOptions]) -> dict[str, Any]:
    """Scores a model. Returns its metrics."""
    return dict(json.loads(use("eval", model, ["--json"], options, data=data)))


def inspect(
    model: Model, data: AnyPath | None = None, **options: Unpack[ModelOptions]
) -> dict[str, Any]:
    """Describes a model, and with data ranks its layers by error."""
    return dict(json.loads(use("inspect", model, ["--json"], options, data=data)))


def predict(
    model: Model,
    inputs: AnyPath | Iterable[AnyPath],
    *,
    out: AnyPath,
    **options: Unpack[PredictOptions],
) -> Path:
    """Runs a model on images, folders or arrays. Returns the folder that it wrote to."""
    use("predict", model, path_words(inputs), options, out=out)
    return Path(out).absolute()


def encode(
    model: AnyPath, image: AnyPath, *, out: AnyPath, **options: Unpack[WriteOptions]
) -> Path:
    """Compresses an image with a codec. Returns the coded file."""
    use("encode", model, [path_word(image)], options, out=out)
    return Path(out).absolute()


def decode(model: AnyPath, file: AnyPath, *, out: AnyPath, **options: Unpack[WriteOptions]) -> Path:
    """Restores an image that `encode` has compressed. Returns the image's file."""
    use("decode", model, [path_word(file)], options, out=out)
    return Path(out).absolute()


def report(
    runs: AnyPath | Iterable[AnyPath],
    *,
    out: AnyPath,
    data: AnyPath | None = None,
    **options: Unpack[WriteOptions],
) -> Path:
    """Compares runs on one page. Returns its file."""
    require_known("report", options, WriteOptions)
    execute(["report", *path_words(runs), *option_words(options, data=data, out=out)])
    return Path(out).absolute()


def path_words(paths: AnyPath | Iterable[AnyPath]) -> list[str]:
    return list(map(path_word, [paths] if isinstance(paths, str | os.PathLike) else paths))


def use(
    command: str, model: Model, words: list[str], options: Options, **paths: AnyPath | None
) -> str:
    require_known(command, options, PredictOptions if "out" in paths else ModelOptions)
    with named(model, options) as name:
        return execute([command, name, *words, *option_words(options, **paths)])
