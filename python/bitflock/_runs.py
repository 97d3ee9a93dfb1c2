"""The commands that fill a run folder."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from bitflock._error import FAILED, Error
from bitflock._models import Model, named
from bitflock._options import ResumeOptions, RunOptions, Unpack, option_words, require_known
from bitflock._process import execute
from bitflock._summary import Summary, read_summary
from bitflock._words import AnyPath, path_word

RUNS = Path("runs")


def train(model: Model, data: AnyPath, **options: Unpack[RunOptions]) -> Summary:
    """Trains or fine-tunes a model in float."""
    return start("train", model, data, options)


def calibrate(model: Model, data: AnyPath, **options: Unpack[RunOptions]) -> Summary:
    """Quantizes a model without training."""
    return start("calibrate", model, data, options)


def qat(model: Model, data: AnyPath, **options: Unpack[RunOptions]) -> Summary:
    """Calibrates if needed, then trains the quantized model."""
    return start("qat", model, data, options)


def codebook(model: Model, data: AnyPath, **options: Unpack[RunOptions]) -> Summary:
    """Shrinks a model by product quantization, then fine-tunes it."""
    return start("codebook", model, data, options)


def prune(model: Model, data: AnyPath, **options: Unpack[RunOptions]) -> Summary:
    """Removes channels, then recovers by distillation."""
    return start("prune", model, data, options)


def compress(model: Model, data: AnyPath, **options: Unpack[RunOptions]) -> Summary:
    """Finds the cheapest file that is still accurate, by pruning and quantization."""
    return start("compress", model, data, options)


def run(
    recipe: AnyPath,
    *,
    model: "Model | None" = None,
    data: AnyPath | None = None,
    **options: Unpack[RunOptions],
) -> Summary:
    """Runs the stages of a recipe. `model` and `data` replace its own."""
    return start("run", model, data, options, recipe)


def resume(
    run: AnyPath,
    *,
    model: AnyPath | None = None,
    data: AnyPath | None = None,
    **options: Unpack[ResumeOptions],
) -> Summary:
    """Continues a run that was stopped or has failed. `model` and `data` say where they are now."""
    require_known("resume", options, ResumeOptions)
    execute(["resume", path_word(run), *option_words(options, model=model, data=data)])
    return read_summary(Path(run).absolute())


def start(
    command: str,
    model: "Model | None",
    data: AnyPath | None,
    options: RunOptions,
    recipe: AnyPath | None = None,
) -> Summary:
    require_known(command, options, RunOptions)
    is_dry = options.get("dry_run", False)
    with contextlib.ExitStack() as stack:
        given = options.get("out")
        if given is None:
            given = next(unused_folders(command)) if is_dry else stack.enter_context(fresh(command))
        out = Path(given).absolute()
        words = [command] if recipe is None else [command, path_word(recipe)]
        if model is not None:
            name = stack.enter_context(named(model, options, None if is_dry else out))
            words += [name] if recipe is None else ["--model", name]
        words += option_words(options, data=data, out=given)
        if is_dry:
            return Summary(json.loads(execute([*words, "--json"])), out)
        execute(words)
        return read_summary(out)


def unused_folders(command: str) -> Iterator[Path]:
    folders = (RUNS.absolute() / f"{command}-{number}" for number in itertools.count(1))
    return (folder for folder in folders if not folder.exists())


@contextlib.contextmanager
def fresh(command: str) -> Iterator[Path]:
    """Made at once, so that calls at the same time get different ones."""
    for folder in unused_folders(command):
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise Error(f"cannot make '{folder}': {error.strerror}; give out=", FAILED) from error
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # which works only if the run never began
