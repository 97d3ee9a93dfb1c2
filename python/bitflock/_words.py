"""Spells Python values as the words of a command line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

AnyPath: TypeAlias = str | os.PathLike[str]
Value: TypeAlias = bool | int | float | AnyPath | Sequence[int | float | str] | None
Settings: TypeAlias = Mapping[str, Value]

SOURCE_PREFIXES = ("zoo:", "hf:")


def path_word(path: AnyPath) -> str:
    """In full, so that it is taken neither for a flag nor for a setting. Empty, it is refused."""
    return str(Path(path).absolute()) if os.fspath(path) else ""


def model_word(model: AnyPath) -> str:
    is_name = isinstance(model, str) and model.startswith(SOURCE_PREFIXES)
    return str(model) if is_name else path_word(model)


def value_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return path_word(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{','.join(map(value_text, value))}]"
    return str(value)


def setting_words(settings: Settings) -> list[str]:
    # The plus signs keep a key from being taken for a flag, or for a file of that name.
    return [f"++{key}={value_text(value)}" for key, value in settings.items() if value is not None]


def flag_words(flags: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words
