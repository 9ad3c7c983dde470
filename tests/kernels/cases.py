"""One call of an op, described by its sizes and options, and seeded inputs for it."""

from dataclasses import dataclass, replace

import torch

import toan_kernels as tk

OPS = ("tomm", "gpbp", "tomm_gpbp")


@dataclass(frozen=True)
class Case:
    op: str
    lead: tuple = ()
    queries: int = 2
    ways: int = 2
    shots: int = 2
    labels: tuple | None = None  # replaces `shots`
    size: tuple = (5, 5)
    key_size: tuple | None = None  # None: as the query's
    key_channels: int = 16
    channels: int = 16
    value: bool = True  # False: tomm's default, the key
    softmax: str = "per_shot"
    scale: float | None = None
    mask: bool = False
    dropout: float = 0.0
    target: bool = True  # False: tomm_distance's default, the query
    weights: bool = True
    k: int = 3
    metric: str = "dot"
    bilinear_dim: int = 32
    groups: int = 2
    biases: tuple = ("u_bias", "v_bias")
    conv: int | None = None  # output channels
    conv_bias: bool = True
    padding: int = 0
    pool: bool = False
    seed: int = 0

    def options(self, device):
        options = {}
        if self.op == "nearest":
            options.update(k=self.k, metric=self.metric)
        elif self.op != "gpbp":
            options.update(softmax=self.softmax, scale=self.scale)
        if self.op != "gpbp" and self.labels is not None:
            options.update(labels=torch.tensor(self.labels, device=device), ways=self.ways)
        if self.mask:
            options.update(key_mask=self.key_mask().to(device))
        if self.dropout:
            options.update(dropout_p=self.dropout)
        if self.conv is not None:
            options.update(conv_padding=self.padding)
        if self.pool:
            options.update(conv_pool=True)
        return options

    def key_mask(self):
        """Random, with the first support left empty, and the last with only its last key."""
        shape = self.shapes()["key"]
        generator = torch.Generator().manual_seed(self.seed)
        mask = torch.rand(*shape[:-3], *shape[-2:], generator=generator) < 0.6
        supports = mask.view(-1, shape[-2] * shape[-1])
        supports[0] = supports[-1] = False
        supports[-1, -1] = True
        return mask

    def __call__(self, backend, **tensors):
        options = self.options(tensors["query"].device)
        if self.dropout:
            torch.manual_seed(self.seed)
        return self.output(getattr(tk, self.op)(**tensors, **options, backend=backend))

    def output(self, result):
        """The op's differentiable result. Of `nearest`, its values with 0 for an absent match."""
        if self.op != "nearest":
            return result
        return (
            result.values.movedim(-3, -1)
            .where(result.indices.movedim(-3, -1) >= 0, 0)
            .movedim(-1, -3)
        )

    def shapes(self):
        supports = (self.ways, self.shots) if self.labels is None else (len(self.labels),)
        key_size = self.key_size or self.size
        features = (*self.lead, self.queries, self.channels, *self.size)
        if self.op == "gpbp":
            pairs = (*self.lead, self.queries, self.ways)
            shapes = {"prototypes": (*pairs, self.channels, *self.size), "query": features}
        else:
            shapes = {
                "query": (*self.lead, self.queries, self.key_channels, *self.size),
                "key": (*self.lead, *supports, self.key_channels, *key_size),
            }
            if self.value and self.op != "nearest":
                shapes["value"] = (*self.lead, *supports, self.channels, *key_size)
        if self.op == "tomm_gpbp":
            shapes["query_features"] = features
        if self.op == "tomm_distance" and self.target:
            shapes["target"] = features
        if self.op == "tomm_distance" and self.weights:
            shapes["weights"] = (*self.lead, self.queries, *self.size)
        if "gpbp" in self.op:
            shapes["u"] = shapes["v"] = (self.bilinear_dim, self.channels // self.groups)
            shapes.update({name: (self.bilinear_dim,) for name in self.biases})
        if self.conv is not None:
            shapes["conv_weight"] = (self.conv, self.bilinear_dim, 3, 3)
            if self.conv_bias:
                shapes["conv_bias"] = (self.conv,)
        return shapes

    def tensors(self):
        """Inputs in float64 and NCHW, by argument name."""
        generator = torch.Generator().manual_seed(self.seed)
        tensors = {
            name: torch.randn(shape, generator=generator).double()
            for name, shape in self.shapes().items()
        }
        if self.op == "nearest":  # on this grid no rounding decides which key wins
            return {name: (4 * x).round().clamp(-12, 12) / 4 for name, x in tensors.items()}
        for name in {"u", "v", "conv_weight"} & tensors.keys():
            tensors[name] /= tensors[name][0].numel() ** 0.5
        if "gpbp" not in self.op or self.queries == 0:
            return tensors
        if self.op == "gpbp":
            projected = {"u": tensors["prototypes"], "v": tensors["query"]}
        else:
            attention = {name: tensors[name] for name in ("query", "key", "value")}
            prototypes = replace(self, op="tomm", conv=None, pool=False)("reference", **attention)
            projected = {"u": prototypes, "v": tensors["query_features"]}
        for name, maps in projected.items():
            if f"{name}_bias" in tensors:
                tensors[f"{name}_bias"] = _bias_clear_of_zero(maps, tensors[name], self.groups)
        return tensors


def _bias_clear_of_zero(maps, weight, groups):
    """A bias that puts each channel's ReLU threshold in a wide gap between its inputs.

    One ReLU input within rounding of 0 flips a gradient, which is no fault of a kernel. The gap is
    taken from the middle half of the inputs, so every channel has both live and dead positions.
    """
    rows = maps.movedim(-3, -1).flatten(0, -2).unflatten(1, (groups, -1))
    inputs = torch.einsum("rgi,gmi->gmr", rows, weight.unflatten(0, (groups, -1))).flatten(0, 1)
    count = inputs.shape[1]
    if count == 1:
        return torch.tensor([0.5, -0.5]).repeat(len(weight))[: len(weight)] - inputs[:, 0]
    middle = inputs.sort().values[:, count // 4 : count - count // 4]
    gap, index = middle.diff().max(dim=1)
    return -(middle.gather(1, index[:, None])[:, 0] + gap / 2)


# Each op once, and the two with a conv once more: the paths through a back end.
PATHS = {
    "tomm": Case("tomm"),
    "tomm_distance": Case("tomm_distance"),
    "nearest": Case("nearest"),
    "gpbp": Case("gpbp"),
    "gpbp+conv": Case("gpbp", conv=16),
    "tomm_gpbp": Case("tomm_gpbp"),
    "tomm_gpbp+conv": Case("tomm_gpbp", conv=16),
}

# The least that reaches every loop of the Triton kernels for GPBP's standard sizes.
STANDARD = Case("gpbp", queries=3, ways=5, size=(4, 5), channels=32, bilinear_dim=256, conv=64)

# 65,536 pairs: one more than the second and third axes of a CUDA grid hold.
GRID_LIMIT = dict(queries=256, ways=256, shots=1, size=(1, 1), key_size=(1, 2), padding=1)
