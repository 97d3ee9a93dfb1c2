"""Turns a torch.nn.Module into ONNX. Importing this imports torch."""

import copy
import io
import re
import warnings
from collections.abc import Mapping

import onnx
import torch
from torch import nn

from bitflock._error import BAD_INPUT, Error
from bitflock._words import Settings, value_text

OPSET = 18


def export(module: object, example: object, settings: Settings) -> bytes:
    """The module stays as it is, on its device and in its mode."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"a model is a path or a torch.nn.Module, not {type(module).__name__}")
    given = blank_images(module, settings) if example is None else example
    inputs = given if isinstance(given, tuple) else (given,)
    if not all(isinstance(tensor, torch.Tensor) for tensor in inputs):
        raise TypeError("example must be a tensor, or a tuple of tensors")
    inputs = tuple(x.detach().cpu().float() if x.is_floating_point() else x.cpu() for x in inputs)
    try:
        return trace(copy_of(unwrapped(module)).cpu().float().eval(), inputs)
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
        cause = str(error).partition("\n")[0]
        raise Error(
            f"cannot export the {type(module).__name__} for an input of {shapes}: {cause}; give "
            "another example, or an ONNX file",
            BAD_INPUT,
        ) from error


def blank_images(module: nn.Module, settings: Settings) -> torch.Tensor:
    # No default: most networks run at any size, and would just score badly at a wrong one.
    size = re.fullmatch(
        r"[\[(]? *(\d+) *(?:, *(\d+) *)?[\])]?", value_text(settings.get("data.size"))
    )
    if not size:
        raise Error(
            "a torch.nn.Module does not say what size it takes; give settings={'data.size': "
            "[224, 224]}, or example=torch.zeros(1, 3, 224, 224)",
            BAD_INPUT,
        )
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    is_gray = settings.get("data.channels") == "gray" or (first and first.in_channels == 1)
    return torch.zeros(1, 1 if is_gray else 3, int(size[1]), int(size[2] or size[1]))


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers for several devices and for torch.compile, which cannot be traced."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def copy_of(module: nn.Module) -> nn.Module:
    # deepcopy refuses computed tensors, such as weight_norm's or a kept activation.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


def names_for(values: object, stem: str) -> list[str]:
    """For the tensors in nested lists and dicts, in the order in which the exporter takes them."""
    if isinstance(values, Mapping):
        return [name for key, value in values.items() for name in names_for(value, str(key))]
    if not isinstance(values, list | tuple):
        return [stem] if isinstance(values, torch.Tensor) else []
    if len(values) == 1:
        return names_for(values[0], stem)
    return [name for i, value in enumerate(values) for name in names_for(value, f"{stem}_{i}")]


def trace(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> bytes:
    file = io.BytesIO()
    input_names = names_for(inputs, "input")
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            module,
            inputs,
            file,
            input_names=input_names,
            output_names=names_for(module(*inputs), "output"),
            dynamic_axes={name: {0: "N"} for name in input_names},
            opset_version=OPSET,
            # These keep batch normalization, and the names of the layers and their weights.
            dynamo=False,
            do_constant_folding=False,
            # Else weights that happen to be equal, as in new layers, would be tied for good.
            keep_initializers_as_inputs=True,
        )
    model = onnx.load_from_string(file.getvalue())
    weights = {tensor.name for tensor in model.graph.initializer}
    ports = [port for port in model.graph.input if port.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(ports)
    return bytes(model.SerializeToString())
