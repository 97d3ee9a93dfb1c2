"""The keyword arguments that several functions share."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from bitflock._words import AnyPath, Settings, flag_words, path_word, setting_words

if sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
else:
    from typing_extensions import Unpack as Unpack

if TYPE_CHECKING:
    from torch import Tensor


class Options(TypedDict, total=False):
    """The command line's `key=value` settings, and its flags that say where work runs."""

    settings: Settings
    workers: int
    threads: int
    hosts: str
    device: Literal["cpu", "cuda"]


class ModelOptions(Options, total=False):
    example: "Tensor | tuple[Tensor, ...]"  # a batch that a torch.nn.Module is exported with


class WriteOptions(Options, total=False):
    force: bool  # whether files that are there may be replaced


class PredictOptions(ModelOptions, WriteOptions, total=False):
    pass


class ResumeOptions(Options, total=False):
    retries: int


class RunOptions(ModelOptions, WriteOptions, ResumeOptions, total=False):
    out: AnyPath | None
    dry_run: bool


def require_known(function: str, options: Mapping[str, object], kind: Any) -> None:
    """Python checks no keyword that `**options` takes."""
    for name in options.keys() - kind.__optional_keys__:
        raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")


def option_words(options: Mapping[str, Any], **paths: AnyPath | None) -> list[str]:
    flags = {name: path_word(path) for name, path in paths.items() if path is not None}
    own = ("settings", "example", "out")
    flags |= {name: value for name, value in options.items() if name not in own}
    return [*setting_words(options.get("settings", {})), *flag_words(flags)]
