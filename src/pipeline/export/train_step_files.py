"""Writes the training step's files, and checks each against the step run eagerly."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.console import warn
from pipeline.data.randomness import isolated_randomness
from pipeline.errors import RunError
from pipeline.export.conversion import explained, to_onnx
from pipeline.export.torch_program import OPSET, write_encoder
from pipeline.export.train_step import Step, Tensors, trace
from pipeline.export.verify import require_sample
from pipeline.models.check import is_lightning_module
from pipeline.plugin.exporter import ExportContext

if TYPE_CHECKING:
    from pipeline.export.train_step_spec import TrainStep

Runner = Callable[[Tensors], Tensors]
CHECKED_BATCH_SIZES = (11, 37, 4)
_FIX = "Leave this format out with '~exporter.train_step'."


def write(spec: TrainStep, context: ExportContext) -> Path:
    require_sample(context)
    if is_lightning_module(context.model):
        raise RunError(f"a LightningModule's own training_step cannot be traced. {_FIX}")
    if context.schema.named_inputs:
        raise RunError(f"the training step takes one input tensor, and not named ones. {_FIX}")
    folder = context.path / "train_step"
    folder.mkdir()
    step = Step(context, spec.row_weights)
    with explained("the training step cannot be traced", f"{_FIX}"):
        program = trace(step)
    if spec.onnx is not False:
        try:
            converted = _write_onnx(program, step, folder / "step.onnx")
        except RunError as error:
            if spec.onnx:
                raise
            (folder / "step.onnx").unlink(missing_ok=True)
            warn(f"exporter=train_step writes step.pt2 alone: {str(error).splitlines()[0]}")
        else:
            _verify(converted, step)
    with explained("the training step cannot be saved", _FIX):
        program.example_inputs = None  # They hold training rows, and would be stored as a pickle.
        torch.export.save(program, folder / "step.pt2")
        reloaded = torch.export.load(folder / "step.pt2").module()
    _verify(reloaded, step)

    np.savez(folder / "state.npz", allow_pickle=False, **_arrays(step.state))
    groups = [{"lr": group["lr"], "parameters": group["param_names"]} for group in step.groups]
    description = {"groups": groups, "labels": context.schema.labels}
    (folder / "step.json").write_text(json.dumps(description, indent=2) + "\n")
    write_encoder(context.schema, folder)
    return folder


def _write_onnx(program: torch.export.ExportedProgram, step: Step, path: Path) -> Runner:
    import onnxruntime

    outputs = list(program.call_spec.out_spec.context)
    with explained("the step cannot be converted to ONNX", "Set exporter.train_step.onnx=false."):
        inputs = [*step.state, *step.example(2)]
        model = to_onnx(program, OPSET, input_names=inputs, output_names=outputs)
        path.write_bytes(model.SerializeToString())
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(given: Tensors) -> Tensors:
        results = session.run(outputs, _arrays(given))
        return dict(zip(outputs, map(torch.from_numpy, results), strict=True))

    return run


def _arrays(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: value.numpy() for name, value in tensors.items()}


def _verify(exported: Runner, step: Step) -> None:
    """Compares all but the trained weights, in which Adam magnifies a zero gradient's rounding.

    Those show in the next step's loss, for which each side goes on from its own state.
    """
    with explained("the exported step does not run", _FIX):
        given = _loop(exported, step, seed=0)
        expected, again = (_loop(step, step, seed) for seed in (0, 1))
    for name, value in expected.items():
        if np.array_equal(value, again[name]):
            allowed = 1e-5 + 1e-3 * np.abs(value).max(initial=0)
            agrees = np.allclose(given[name], value, rtol=0, atol=allowed)
        else:  # Dropout draws other masks in another runtime.
            agrees = np.array_equal(np.isfinite(given[name]), np.isfinite(value))
        if not agrees:
            raise RunError(f"the exported step differs from PyTorch in {name}.")


def _loop(run: Runner, step: Step, seed: int) -> dict[str, np.ndarray]:
    """The state after the first step, and each step's loss."""
    state, seen = step.state, {}
    with isolated_randomness(seed):
        for count, rows in enumerate(CHECKED_BATCH_SIZES, 1):
            results = run(state | step.example(rows))
            state = {name: results[f"new/{name}"] for name in state}
            if count == 1:
                seen = {
                    n: v for n, v in state.items() if n.removeprefix("model/") not in step.slots
                }
            seen[f"the loss of step {count}"] = results["loss"]
    return _arrays({name: value.double() for name, value in seen.items()})
