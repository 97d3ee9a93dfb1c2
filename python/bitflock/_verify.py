"""Scores a run's file in ONNX Runtime, with the program's own readers and metrics."""

import json
import os
import sys
from pathlib import Path
from typing import Any, TypedDict

from bitflock._error import BAD_INPUT, FAILED, Error
from bitflock._process import execute
from bitflock._summary import read_summary
from bitflock._words import AnyPath, Settings, path_word, setting_words


class Verification(TypedDict):
    reported: dict[str, Any]
    onnxruntime: dict[str, Any]


def verify(
    run: AnyPath, *, data: AnyPath | None = None, settings: Settings | None = None
) -> Verification:
    """Returns the run's metrics, and those of its model.onnx in ONNX Runtime on the same images.

    `data` says where the images are now, and `settings` replace those of the run's last stage.
    """
    from yaml import YAMLError

    from bitflock._recipe import read_scoring

    folder = Path(run).absolute()
    try:
        summary = read_summary(folder)
        if summary["status"] != "done":
            raise Error(f"the run in '{folder}' is {summary['status']}, not done", BAD_INPUT)
        scoring = read_scoring(folder)
    except OSError as error:
        raise Error(f"cannot read '{error.filename}': {error.strerror}", BAD_INPUT) from error
    except (LookupError, TypeError, ValueError, YAMLError) as error:
        raise Error(f"'{folder}' has a damaged summary.json or recipe.yaml", BAD_INPUT) from error
    used = {**scoring.settings, "train.teacher": scoring.original, **(settings or {})}
    teacher = used["train.teacher"]
    if teacher == scoring.original and scoring.original and is_gone(scoring.original):
        print(f"note: '{teacher}' is gone, so nothing is compared with it", file=sys.stderr)
        del used["train.teacher"]
    words = ["eval", str(summary.model), "--data", path_word(data or scoring.data), "--json"]
    words += ["--device", "cpu", "--workers", "1", *setting_words(used)]
    measured = json.loads(execute_with_onnxruntime(words, summary.model))
    return {"reported": summary.get("metrics") or {}, "onnxruntime": measured}


def is_gone(model: str) -> bool:
    return os.path.isabs(model) and not os.path.exists(model)


def execute_with_onnxruntime(words: list[str], model: Path) -> str:
    # Here, since the command's every start would wait for these.
    from concurrent.futures import ThreadPoolExecutor

    from bitflock._runtime import VARIABLE, serve

    requests, their_requests = os.pipe()
    their_replies, replies = os.pipe()
    theirs = (their_requests, their_replies)

    def answer() -> bool:
        # Closing them is what ends the program if ONNX Runtime fails.
        with open(requests, "rb") as reading, open(replies, "wb") as writing:
            return serve(model, reading, writing)

    with ThreadPoolExecutor(1) as thread:
        answering = thread.submit(answer)
        try:
            try:
                output = execute(words, {VARIABLE: f"{their_requests} {their_replies}"}, theirs)
            finally:
                for end in theirs:
                    os.close(end)
        except Error as error:
            cause = answering.exception()
            if cause is None or error.exit_status != FAILED or isinstance(cause, BrokenPipeError):
                raise
            raise Error(f"ONNX Runtime cannot run '{model}': {cause}", FAILED) from cause
    if not answering.result():
        raise Error("the program did not use ONNX Runtime; build or install it again", FAILED)
    return output
