"""The training loop: step, log, validate, save."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event, current_thread, main_thread

from torch import Tensor

from toan import runs
from toan.evaluation.accuracy import Accuracy, episode_accuracies
from toan.models import module_of
from toan.runtime.console import progress_bar, remark
from toan.runtime.packing import packed_state
from toan.training.plan import Plan
from toan.training.settings import INTERVALS
from toan.training.step import TrainStep
from toan.training.writer import Diverged, Progress, RunWriter


@dataclass(frozen=True)
class Reporting:
    """How often to log and save. None of it changes a weight."""

    save_every: int = INTERVALS["save_every"].default
    log_every: int = INTERVALS["log_every"].default
    on_log: Callable[[dict[str, float]], object] | None = None


@dataclass
class Loop:
    plan: Plan
    step: TrainStep
    progress: Progress
    best: dict[str, Tensor]  # the weights with the best validation accuracy so far
    writer: RunWriter | None  # only the first process has one
    reporting: Reporting
    use_graphs: bool

    def run(self, out: os.PathLike[str]) -> None:
        """Train to the last episode. A signal saves the run, and then raises KeyboardInterrupt."""
        settings, progress, processes = self.plan.settings, self.progress, self.step.processes
        first, stride = progress.episode, settings.episodes_per_step
        began = time.monotonic() - progress.seconds
        shown: dict[str, str] = {}
        bar = progress_bar("training", settings.episodes, initial=first, disable=not self.writer)
        with _catching_signals() as stop, bar:
            for episode in range(first, settings.episodes, stride):
                self.step(episode)
                if episode == 0:  # from here on, whatever stops the run, the model has seen data
                    runs.remember(module_of(self.plan.model), out, self.plan.config)
                bar.update(stride)
                done, stopping = episode + stride, processes.any(stop.is_set())
                # In pre-training only the encoder learns, so there is no model to validate yet.
                can_validate = self.plan.val is not None and done > settings.pretrain
                validate = can_validate and settings.due(done, settings.val_every)
                save = stopping or validate or settings.due(done, self.reporting.save_every)
                if not (save or settings.due(done, self.reporting.log_every)):
                    continue

                metrics = self._training_metrics(done, check_weights=save)
                shown["loss"] = f"{metrics['loss']:.4f}"
                shown["accuracy"] = f"{metrics['accuracy']:.1f}%"
                if validate and self.writer:
                    val = self._validate(done)
                    if math.isnan(val.mean):
                        raise self._diverged(done)
                    metrics |= {"val_accuracy": val.mean, "val_ci95": val.ci95}
                    shown["val"] = f"{val.mean:.1f}%"
                bar.set_postfix(shown, refresh=False)
                progress.episode, progress.seconds = done, time.monotonic() - began
                self._write(metrics | {"lr": self.step.rate, "seconds": progress.seconds}, save)
                if stopping:
                    break
        if processes.any(stop.is_set()):
            raise KeyboardInterrupt(f"interrupted. {self._kept()}")

    def validate_given_weights(self) -> None:
        """Before any update, so that the run keeps no weights that validate worse than these."""
        if self.writer and self.plan.val is not None:
            val = self._validate(done=0)
            remark(f"Before training, the validation accuracy is {val.mean:.2f}%.")

    def write_weights(self) -> None:
        if self.writer:
            weights = self.best or packed_state(module_of(self.plan.model))
            self.writer.write_weights(self.plan.model, self.progress, weights)

    def _training_metrics(self, done: int, check_weights: bool) -> dict[str, float]:
        """The means since the last line of metrics. Only here does the host wait for the device."""
        totals = self.step.processes.sum(self.step.totals.cpu())
        loss, accuracy = (totals / (done - self.progress.episode)).tolist()
        self.step.totals.zero_()
        # The loss comes before the update, so a step can ruin the weights and not yet show it.
        if not math.isfinite(loss) or (check_weights and not self.step.is_finite()):
            raise self._diverged(done)
        return {"loss": loss, "accuracy": 100 * accuracy}

    def _validate(self, done: int) -> Accuracy:
        """The accuracy of the weights as they are. If it is the best so far, they are kept."""
        plan, progress = self.plan, self.progress
        assert plan.val is not None
        episodes = plan.settings.val_episodes
        val = Accuracy.of(
            episode_accuracies(plan.model, plan.val, episodes, use_graphs=self.use_graphs)
        )
        best = -1 if progress.best_accuracy is None else progress.best_accuracy
        # Trained weights win a tie with the given ones. NaN wins nothing.
        if val.mean > best or (val.mean == best and progress.best_episode == 0):
            progress.best_episode, progress.best_accuracy = done, val.mean
            self.best = {k: t.clone() for k, t in packed_state(module_of(plan.model)).items()}
        return val

    def _write(self, metrics: dict[str, float], save: bool) -> None:
        if not self.writer:
            return
        self.writer.log(self.progress.episode, metrics)
        if save:
            self.writer.save(self.progress, self.step.state(), self.best)
            self.write_weights()
        if self.reporting.on_log:  # last, so that its failure loses nothing
            self.reporting.on_log({"episode": self.progress.episode, **metrics})

    def _diverged(self, done: int) -> Diverged:
        return Diverged(
            f"the loss or the model turned NaN or infinite in episodes {self.progress.episode + 1} "
            f"to {done}; a new run with a lower --lr may help. {self._kept()}"
        )

    def _kept(self) -> str:
        if not self.writer:
            return "The first process reports what is saved"
        return self.writer.kept()


@contextmanager
def _catching_signals() -> Iterator[Event]:
    """Turn Ctrl-C, SIGTERM and a hang-up into a flag, so that no step or save is cut in half."""
    stop = Event()

    def handler(*_: object) -> None:
        if not stop.is_set():
            stop.set()
            with suppress(OSError):  # Ctrl-C also ends the reader of a pipe
                os.write(2, b"\nSaving, then stopping.\n")  # the signal may come in mid-print

    signals = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and under nohup it must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    if current_thread() is not main_thread():  # only that one may handle signals
        signals = []
    before = {number: signal.signal(number, handler) for number in signals}
    try:
        yield stop
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
