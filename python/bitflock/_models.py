"""A model argument as something that the program can open."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from bitflock._error import FAILED, Error
from bitflock._summary import Summary
from bitflock._words import AnyPath, model_word

if TYPE_CHECKING:
    from torch.nn import Module

Model: TypeAlias = "AnyPath | Module"


@contextlib.contextmanager
def named(model: Model, options: Mapping[str, Any], run: Path | None = None) -> Iterator[str]:
    """A module's file lasts for the block, or for as long as the `run` that starts from it."""
    if isinstance(model, str | os.PathLike):
        yield model_word(model.model if isinstance(model, Summary) else model)
        return
    from bitflock._export import export

    content = export(model, options.get("example"), options.get("settings", {}))
    with tempfile.TemporaryDirectory() if run is None else contextlib.nullcontext(run) as folder:
        # By content, so that it cannot replace the input of a run that is there already.
        file = Path(folder, f"input-{hashlib.sha256(content).hexdigest()[:12]}.onnx")
        was_there, earlier_run = file.exists(), run_mark(file.parent)
        try:
            write_whole(file, content)
            yield str(file)
        finally:
            if not was_there and run_mark(file.parent) == earlier_run and file.exists():
                file.unlink()


def write_whole(file: Path, content: bytes) -> None:
    partial = file.with_suffix(".partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)
    except OSError as error:
        raise Error(f"cannot write '{file}': {error.strerror}", FAILED) from error


def run_mark(folder: Path) -> list[int]:
    """Changes when a run begins in the folder, or one that is to replace it."""
    recipes = (folder / "recipe.yaml", folder / "next.partial/recipe.yaml")
    return [recipe.stat().st_mtime_ns for recipe in recipes if recipe.exists()]
