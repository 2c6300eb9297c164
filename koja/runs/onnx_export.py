"""Writes the graphs that a network offers as ONNX files, and refuses any that onnxruntime computes otherwise."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from koja.contract import NetworkOffer, OnnxGraph
from koja.errors import InputError
from koja.system.extras import install_command, is_installed
from koja.system.files import atomic_folder

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_TOLERANCE = 1e-4


def export_onnx(network: nn.Module, folder: Path) -> None:
    if (graphs := NetworkOffer.of(network).onnx_graphs) is None:
        raise InputError(
            f"{type(network).__name__} cannot be exported to ONNX. The models that can are model=progan, model=ctc, "
            "and a network of your own that defines onnx_graphs(). `koja export --help` lists the other formats."
        )
    if not all(map(is_installed, _PACKAGES)):
        raise InputError(f"Exporting to ONNX needs more packages:\n  {install_command()} {' '.join(_PACKAGES)}")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with atomic_folder(folder) as partial, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for name, graph in graphs().items():
            _write(graph, partial / f"{name}.onnx")
            _check(graph, partial / f"{name}.onnx")


def _write(graph: OnnxGraph, file: Path) -> None:
    from onnxscript import optimizer

    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                graph.module.eval(),
                tuple(graph.examples[0]),
                input_names=[*graph.inputs],
                output_names=graph.outputs,
                dynamic_shapes=tuple(dict(enumerate(axes)) or None for axes in graph.inputs.values()),
                dynamo=True,
                optimize=False,  # Its rewrites take the addition of an epsilon for that of zero.
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(f"torch cannot export {type(graph.module).__name__} to ONNX: {cause}") from error
    assert program is not None
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    program.model.metadata_props.update({key: json.dumps(own, ensure_ascii=False) for key, own in graph.facts.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These hold tracebacks, with this machine's paths.
    program.save(file)


@torch.no_grad()
def _check(graph: OnnxGraph, file: Path) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    for example in graph.examples:
        shapes = ", ".join(str([*own.shape]) for own in example)
        try:
            theirs = session.run(None, {name: own.numpy() for name, own in zip(graph.inputs, example, strict=True)})
        except Exception as error:  # onnxruntime's errors share no narrower class.
            raise InputError(f"onnxruntime cannot run {file.name} on inputs of {shapes}: {error}") from error
        ours = graph.module(*example)
        for name, found, expected in zip(graph.outputs, theirs, ours if type(ours) is tuple else [ours], strict=True):
            if found.shape != expected.shape or not np.allclose(found, expected.numpy(), _TOLERANCE, _TOLERANCE):
                raise InputError(f"onnxruntime gives other {name} than torch on inputs of {shapes}.")
