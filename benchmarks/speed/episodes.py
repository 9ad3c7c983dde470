"""Whole episodes as rows of a race: from NCHW image tensors to logits, or to an optimiser step."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.baselines import best_inference, best_training, plain
from benchmarks.speed.baselines.variant import Variant, in_chunks
from benchmarks.speed.memory import lean_variants
from benchmarks.speed.nearest import COMPILED_SELECTIONS, search_stages
from benchmarks.speed.search import (
    COMPILED,
    DENSE,
    SDPA_BACKENDS,
    Ladder,
    Search,
    choices,
    chunks_of,
    product_forms,
    sdpa_forms,
)
from benchmarks.speed.timing import Run, Setup, type_name
from benchmarks.speed.work import Stage, Work
from toan.models import FewShotModel, create_model

IMAGE_SIZE = 84
TINY_IMAGE_SIZE = 50  # 11x11 maps, of which the comparator drops a border as it does of 19x19
CLIP = 0.5
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d
# The models whose encoders differ. The others take ProtoNet's, which is tuned and compiled once.
ENCODERS = ("protonet", "dn4", "bitomm")
ENCODED = 75  # images, in the search for the best encoder


def images(setup: Setup, count: int, seed: int) -> Tensor:
    """Smooth random pictures, whose features differ as those of noise would not.

    A longer run of them starts with the shorter one.
    """
    size = TINY_IMAGE_SIZE if setup.tiny else IMAGE_SIZE
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, size, mode="bilinear").to(setup.device)


def _standardise(layer: nn.Linear, run: Callable[[], object]) -> None:
    """Give the layer's outputs in `run` a mean of 0 and a spread of 1. Left as drawn, PABN's logits
    would all be equal in bfloat16, and any contender would agree with them."""
    outputs: list[Tensor] = []
    with layer.register_forward_hook(lambda layer, inputs, out: outputs.append(out)):
        run()
    mean = outputs[0].mean(0)
    spread = (outputs[0] - mean).std()
    layer.weight.div_(spread)
    layer.bias.sub_(mean).div_(spread)


@cache
def shared_model(setup: Setup, name: str, bilinear_dim: int | None = None) -> FewShotModel:
    """A model in eval mode that is scaled to fit `images`, so that its logits depend on them."""
    torch.manual_seed(0)
    size = TINY_IMAGE_SIZE if setup.tiny else IMAGE_SIZE
    if setup.tiny and bilinear_dim:
        bilinear_dim //= 16
    model = create_model(name, backend=setup.backend, bilinear_dim=bilinear_dim, image_size=size)
    norms = [layer for layer in model.modules() if isinstance(layer, BATCH_NORMS)]
    with torch.no_grad():
        for parameter in model.parameters():  # no bias stays 0, and no map the identity
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.dim() == 1 else 0.01)
        if name not in ENCODERS:
            model.encoder.load_state_dict(shared_model(setup, "protonet").encoder.state_dict())
        for norm in norms:
            norm.momentum = 1.0
        episode = images(setup, 3, 0)[:, None], images(setup, 3, 1)
        plain.logits(model.to(setup.device), *episode)
        for norm in norms:
            norm.momentum = 0.1
        model.eval()
        if name in ("pabn", "lrpabn"):  # whose comparators have no batch norm
            _standardise(model.score.hidden, partial(plain.logits, model, *episode))
    return model


def _inference(setup: Setup, forward: Callable[..., Tensor], *inputs: Tensor) -> Run:
    def run() -> list[Tensor]:
        with torch.no_grad(), setup.autocast():
            return [forward(*inputs)]

    return run


@cache
def _encoder(setup: Setup, name: str, compiled: bool) -> Callable[[Tensor], Tensor]:
    return best_inference.encoder(shared_model(setup, name), setup.dtype, compiled)


@dataclass(frozen=True)
class _Encoding(Work):
    """An encoder alone. Its variant is searched once, and serves every model that has it."""

    model: str

    def _images(self, setup: Setup) -> Tensor:
        return images(setup, 5 if setup.tiny else ENCODED, 1)

    def plain(self, setup: Setup) -> Run:
        model = shared_model(setup, self.model)
        return _inference(
            setup, lambda x: plain.encode(model, x).movedim(1, -1), self._images(setup)
        )

    def fused(self, setup: Setup) -> Run:
        encoder = shared_model(setup, self.model).encoder
        return _inference(setup, lambda x: encoder(x).movedim(1, -1), self._images(setup))

    def best(self, setup: Setup, variant: Variant) -> Run:
        encode = _encoder(setup, self.model, variant.encoder_compiled)
        return _inference(
            setup, partial(in_chunks, encode, variant.encoder_chunk), self._images(setup)
        )

    def stages(self, setup: Setup) -> list[Stage]:
        compiled = choices("encoder_compiled", False, True)
        if setup.cuda:
            return [compiled]
        ladder = Ladder("encoder_chunk", chunks_of(ENCODED))
        return [choices("encoder_chunk", 5, 1, None), ladder, compiled]


@cache
def _best_encoding(setup: Setup, name: str) -> Stage:
    work = _Encoding(name)
    search = Search(setup, work, work.judge(setup))
    search.explore()
    best = next(iter(search.times))
    return [dict(encoder_chunk=best.encoder_chunk, encoder_compiled=best.encoder_compiled)]


@dataclass(frozen=True)
class Episode(Work):
    model: str = "toan"
    bilinear_dim: int | None = None
    ways: int = 5
    shots: int = 1
    queries: int = 75
    dtype: torch.dtype | None = None

    def __str__(self) -> str:
        width = f"M = {self.bilinear_dim}" if self.model == "toan" else self.model
        kind = f", {type_name(self.dtype)}" if self.dtype else ""
        return f"{width}, {self.ways}-way {self.shots}-shot, {self.queries} queries{kind}"

    def model_for(self, setup: Setup) -> FewShotModel:
        if self.bilinear_dim is None:  # the cache tells a default from an argument that is None
            return shared_model(setup, self.model)
        return shared_model(setup, self.model, self.bilinear_dim)

    def lean(self, ranked: list[Variant]) -> list[Variant]:
        return lean_variants(ranked, backward=False)

    def describe(self, setup: Setup) -> dict[str, Any]:
        parameters = sum(p.numel() for p in self.model_for(setup).parameters())
        return {"queries": len(self.inputs(setup)[1]), "parameters": parameters}

    def inputs(self, setup: Setup) -> tuple[Tensor, Tensor]:
        """Support [C, K, 3, H, W] and query [P, 3, H, W] images."""
        ways, shots, queries = self.ways, self.shots, self.queries
        if setup.tiny:
            ways, shots, queries = ways * 2 // 5, min(shots, 2), queries // 25
        support = images(setup, ways * shots, 0).unflatten(0, (ways, shots))
        return support, images(setup, queries, 1)


@dataclass(frozen=True)
class Inference(Episode):
    def __str__(self) -> str:
        return f"Inference, {super().__str__()}"

    def plain(self, setup: Setup) -> Run:
        return _inference(setup, plain.logits, self.model_for(setup), *self.inputs(setup))

    def fused(self, setup: Setup) -> Run:
        support, query = self.inputs(setup)
        return _inference(setup, self.model_for(setup), support, None, query)

    @property
    def _encoder_name(self) -> str:
        return self.model if self.model in ENCODERS else "protonet"

    def best(self, setup: Setup, variant: Variant) -> Run:
        encode = _encoder(setup, self._encoder_name, variant.encoder_compiled)
        head = best_inference.head(self.model_for(setup), setup.dtype, variant)

        def forward(support: Tensor, query: Tensor) -> Tensor:
            parts = support.flatten(0, 1), query
            if variant.encoder_chunk is None:
                features = encode(torch.cat(parts)).split([len(part) for part in parts])
            else:
                features = [in_chunks(encode, variant.encoder_chunk, part) for part in parts]
            return head(features[0].unflatten(0, support.shape[:2]), features[1])

        return _inference(setup, forward, *self.inputs(setup))

    def stages(self, setup: Setup) -> list[Stage]:
        stages = [_best_encoding(setup, self._encoder_name)]
        ladder = Ladder("chunk", chunks_of(self.queries))
        if self.model == "dn4":
            support, query = self.inputs(setup)
            positions = math.prod(self.model_for(setup).feature_shape[1:])
            rows, class_size = len(query) * positions, support.shape[1] * positions
            stages += search_stages(setup, rows, len(support), class_size, plain.NEIGHBOURS)
            return [*stages, COMPILED_SELECTIONS]
        if self.model == "bitomm" and setup.cuda:
            stages += [choices("attention", "shared", "sdpa-rows", "sdpa-pairs"), SDPA_BACKENDS]
        elif self.model == "bitomm":
            attention = [form | dict(attention="shared") for form in product_forms(setup)]
            for form in ("convs", "sdpa-rows", "sdpa-pairs"):
                attention.append(dict(attention=form, product=None))
            stages += [choices("chunk", 5, 25), attention, ladder]
        elif self.model == "toan" and setup.cuda:
            stages += [sdpa_forms(self.shots), SDPA_BACKENDS, DENSE]
        elif self.model == "toan":
            attention = [dict(attention=form, align_first=False) for form in ("sdpa-rows", "convs")]
            attention.append(dict(attention="sdpa-rows", align_first=True))
            if self.shots > 1:
                attention.append(dict(attention="sdpa-shots", align_first=True))
            stages += [choices("chunk", 1, 5, 25), attention, DENSE, ladder]
        elif self.model == "lrpabn" and not setup.cuda:
            stages += [choices("chunk", 5, 25), product_forms(setup), ladder]
        elif not setup.cuda:
            stages += [choices("chunk", 5, 1, 25, None), ladder]
        # On a CPU a compilation takes seconds, and the other rows' heads are small or like these.
        worth_compiling = self in WHOLE_MODEL or self.model in ("bitomm", "lrpabn")
        if worth_compiling or setup.exhaustive or setup.cuda:
            stages.append(COMPILED)
        return stages

    def compiled(self, variant: Variant) -> list[Variant]:
        heads = COMPILED_SELECTIONS if self.model == "dn4" else [dict(compiled=True)]
        return [replace(variant, **head, encoder_compiled=True) for head in heads]


@dataclass(frozen=True)
class TrainingStep(Episode):
    """Forward, backward, clipping and Adam. The rate is 0, so every call does the same work."""

    def __str__(self) -> str:
        return f"Training step, {super().__str__()}"

    def _step(
        self, setup: Setup, model: nn.Module, forward: Callable[..., Tensor], fused: bool
    ) -> Run:
        support, query = self.inputs(setup)
        labels = torch.arange(len(query), device=setup.device) % len(support)
        target = F.one_hot(labels, len(support)).float()
        parameters = list(model.parameters())
        optimizer = torch.optim.Adam(parameters, 0.0, fused=fused, capturable=fused and setup.cuda)

        def run() -> list[Tensor]:
            optimizer.zero_grad()
            with setup.autocast():
                logits = forward(support, query).float()
            F.mse_loss(logits.sigmoid(), target).backward()
            norm = nn.utils.clip_grad_norm_(parameters, CLIP)
            optimizer.step()
            # Clipping would hide gradients that are all too large; their norm shows it.
            return [logits.detach(), *(parameter.grad for parameter in parameters), norm]

        return run

    def _copy(self, setup: Setup) -> FewShotModel:
        return copy.deepcopy(self.model_for(setup)).train()

    def plain(self, setup: Setup) -> Run:
        model = self._copy(setup)
        return self._step(setup, model, partial(plain.logits, model), fused=False)

    def fused(self, setup: Setup) -> Run:
        model = self._copy(setup)
        if setup.cuda:  # as `toan.train` holds the weights there
            model = model.to(memory_format=torch.channels_last)
        return self._step(
            setup, model, lambda support, query: model(support, None, query), fused=True
        )

    def best(self, setup: Setup, variant: Variant) -> Run:
        model = self._copy(setup).to(memory_format=torch.channels_last)
        return self._step(setup, model, best_training.forward(model, variant), fused=True)

    def stages(self, setup: Setup) -> list[Stage]:
        batch_norm = dict(moments=False, chunk=None, dense=False)
        if setup.cuda:
            moments = [dict(moments=True, dense=dense) for dense in (False, True)]
            return [sdpa_forms(self.shots), SDPA_BACKENDS, [batch_norm, *moments], COMPILED]
        moments = [dict(moments=True, chunk=chunk) for chunk in (1, 5)]
        chunks = [[*moments, batch_norm], Ladder("chunk", chunks_of(self.queries), moments=True)]
        return [choices("attention", "sdpa-rows"), *chunks, COMPILED]


WHOLE_MODEL = [
    Inference("toan", 1024),
    Inference("toan", 1024, shots=5, queries=50),
    Inference("toan", 64),
    TrainingStep("toan", 1024),
]
MIXED_STEP = TrainingStep("toan", 1024, dtype=torch.bfloat16)
FLOAT32_INFERENCE = Inference("toan", 1024, dtype=torch.float32)  # for a GPU, under its defaults
SCALING = [WHOLE_MODEL[0], Inference("toan", 1024, queries=750), Inference("toan", 1024, ways=50)]
PROFILED = [WHOLE_MODEL[0], WHOLE_MODEL[-1]]
