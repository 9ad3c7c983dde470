"""One call of `toan.train`: take the run folder, plan, restore the checkpoint, and run the loop."""

import json
import os
import warnings
import zlib
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toan import runs
from toan.errors import InputError
from toan.files import user_path
from toan.models import module_of
from toan.runtime import graphs
from toan.runtime.compute import Compute
from toan.runtime.console import remark
from toan.training.layout import channels_last_weights
from toan.training.loop import Loop, Reporting
from toan.training.plan import Plan, has_given_weights, plan_new_run, plan_resumed_run
from toan.training.processes import Processes, join
from toan.training.recipes import RECIPES
from toan.training.request import Request
from toan.training.step import TrainStep
from toan.training.writer import CHECKPOINT, Progress, RunWriter, read_checkpoint


def train_run(
    request: Request, run: Path, resume: bool, compute: Compute, reporting: Reporting
) -> Progress | None:
    """Train `run` to its last episode. Under torchrun, only the first process gets the result."""
    device = compute.select_device()
    _check_outside_data(run, request)
    with join(device, compute.graphs) as processes, ExitStack() as stack:
        writer = stack.enter_context(RunWriter(run, resume)) if processes.leader else None
        if writer:
            remark(f"Preparing {run}: building the model and reading the images.")
        if resume and (run / runs.CONFIG).exists():
            progress, state, best = read_checkpoint(run)
            plan = plan_resumed_run(
                request, run, bool(state), compute.backend, device, processes.count
            )
        else:
            progress, state, best = Progress(), {}, {}
            plan = plan_new_run(request, compute.backend, device, processes.count)
        if not processes.agree(zlib.crc32(json.dumps([plan.config, progress.episode]).encode())):
            raise InputError("all processes need the same options, data set and run folder")

        # The images may fit one GPU and not another, but the processes capture together or not.
        graphed = processes.all(compute.graphs and _can_capture(plan, request, device))
        if device.type == "cuda":
            stack.enter_context(channels_last_weights(plan.model))
        with graphs.side_stream(device) if graphed else nullcontext():
            step = TrainStep(plan.model, plan.train, plan.settings, processes, request.functions)
        module = module_of(plan.model)
        if state:
            step.load(state, progress.episode, run / CHECKPOINT)
            runs.remember(module, run, plan.config)
        stack.callback(module.eval)
        _note_computer(progress, compute, device, processes, plan.settings.episodes)

        loop = Loop(plan, step, progress, best, writer, reporting, compute.graphs)
        if writer:
            writer.start(plan.config, progress.episode)
            if state:  # the run may have been killed between its checkpoint and its weights
                loop.write_weights()
            remark(_describe(plan, progress, compute, device))
        if not state:
            if has_given_weights(request, plan.model):
                loop.validate_given_weights()
            RECIPES[plan.settings.recipe].initialise(plan.model)
        if graphed and progress.episode < plan.settings.episodes:
            if writer:
                remark("Preparing the kernels, and recording CUDA graphs.")
            stack.callback(step.release)
            step.capture(progress.episode)
        keeps_module = writer is not None and isinstance(request.model, nn.Module)
        try:
            loop.run(run)
        except KeyboardInterrupt:
            if keeps_module and (run / runs.WEIGHTS).exists():
                runs.load_weights(run, module)
            raise
        if keeps_module:
            runs.load_weights(run, module)
    if writer and progress.best_episode == 0:
        remark(
            f"Training only lowered the validation accuracy, so {run} keeps the weights that it "
            "started from. If they are pretrained, lower --lr, or give a short recipe --pretrain 0."
        )
    return progress if writer else None


def _check_outside_data(run: Path, request: Request) -> None:
    if isinstance(request.data, str | os.PathLike):
        folder = os.path.realpath(user_path(request.data))
        if Path(os.path.realpath(run)).is_relative_to(folder):
            raise InputError(
                f"--out {run} is inside the data set, where it would be read as a class"
            )


def _can_capture(plan: Plan, request: Request, device: torch.device) -> bool:
    """A graph would freeze what the user's optimiser or augmentation computes on the host."""
    has_users_code = request.functions.optimizer or request.functions.augment
    ready = plan.model.capturable and plan.train.resident and not has_users_code
    return ready and graphs.available(device)


def _note_computer(
    progress: Progress, compute: Compute, device: torch.device, processes: Processes, episodes: int
) -> None:
    """Record what decides the rounding, and warn if a resumed run has changed it."""
    now: dict[str, Any] = {
        "backend": compute.backend,
        "device": device.type,
        "processes": processes.count,
        "threads": torch.get_num_threads(),
        "PyTorch": torch.__version__,
    }
    changes = [
        f"{key} {before}, now {now.get(key)}"
        for key, before in progress.computed_with.items()
        if before != now.get(key)
    ]
    if changes and processes.leader and progress.episode < episodes:
        warnings.warn(
            f"the run so far used {'; '.join(changes)}. It goes on, but will round differently "
            "from one that was never stopped",
            stacklevel=2,
        )
    progress.computed_with = now


def _describe(plan: Plan, progress: Progress, compute: Compute, device: torch.device) -> str:
    model, settings, data = plan.model, plan.settings, plan.config["data"]
    name = model.config.get("class", model.config["name"])
    validation = "no validation"
    if plan.val:
        classes = len(plan.val.image_set.classes)
        validation = f"{classes} for {plan.val.ways}-way {plan.val.shots}-shot validation"
    lines = [
        f"{name}, {sum(p.numel() for p in model.parameters()):,} parameters, "
        f"{settings.ways}-way {settings.shots}-shot with the {settings.recipe} recipe, "
        f"on {device} with back end {compute.backend}",
        f"{data['name']}, {'cropped' if data['cropped'] else 'uncropped'}: "
        f"{len(plan.train.image_set.classes)} classes for training, {validation}; "
        f"split: {plan.config['split']['source']}",
    ]
    if progress.episode:
        lines.append(f"Resuming after episode {progress.episode}.")
    return "\n".join(lines)
