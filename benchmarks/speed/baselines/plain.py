"""Plain PyTorch: the papers' equations as a researcher would write them, on NCHW tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.baselines.dn4 import NEIGHBOURS
from toan.models.baselines.metric import COSINE_SCALE
from toan.models.baselines.pabn import ROOT_EPSILON

LEAKY_SLOPE = 0.2


def tomm(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Eq. 6. query [P, d, h, w], key [C, K, d, h, w], value [C, K, c, h, w] -> [P, C, c, h, w]"""
    rows = query.flatten(2).mT[:, None, None]
    attention = torch.softmax(rows @ key.flatten(3) / query.shape[1] ** 0.5, -1)
    aligned = value.flatten(3) @ attention.mT
    return aligned.mean(2).unflatten(-1, query.shape[2:])


def tomm_distance(query: Tensor, key: Tensor, value: Tensor, target: Tensor) -> Tensor:
    return (tomm(query, key, value) - target[:, None]).square().sum((2, 3, 4), dtype=torch.float32)


def pairs(prototypes: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """Both sides of every (query, class) pair, each [P * C, c, h, w]."""
    a, b = torch.broadcast_tensors(prototypes, query[:, None])
    return a.flatten(0, 1), b.flatten(0, 1)


def gpbp(
    prototypes: Tensor,
    query: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
) -> Tensor:
    """Eq. 7 to 11, with u and v shaped as conv weights."""
    a, b = pairs(prototypes, query)
    groups = a.shape[1] // u.shape[1]
    z = F.relu(F.conv2d(a, u, u_bias, groups=groups)) * F.relu(
        F.conv2d(b, v, v_bias, groups=groups)
    )
    if conv_weight is not None:
        z = F.conv2d(z, conv_weight, conv_bias)
    return z.unflatten(0, prototypes.shape[:2])


def tomm_gpbp(
    query: Tensor, key: Tensor, value: Tensor, query_features: Tensor, **weights: Tensor
) -> Tensor:
    return gpbp(tomm(query, key, value), query_features, **weights)


def nearest(query: Tensor, key: Tensor, k: int, euclidean: bool) -> tuple[Tensor, Tensor]:
    """query [P, n, d], key [C, K, m, d] -> values and indices [P, C, n, k]"""
    keys = key.flatten(1, 2)
    scores = torch.einsum("pnd,cmd->pcnm", query, keys)
    if euclidean:
        squares = query.square().sum(-1)[:, None, :, None] + keys.square().sum(-1)[:, None]
        scores = 2 * scores - squares
    values, indices = scores.topk(k)
    return values.float(), indices


def scores_at(query: Tensor, key: Tensor, indices: Tensor, euclidean: bool) -> Tensor:
    """The values that belong to `nearest`'s indices."""
    classes = torch.arange(len(key), device=key.device)[:, None, None]
    keys = F.embedding(indices + classes * key.shape[1:3].numel(), key.flatten(0, 2))
    rows = query[:, None, :, None]
    return -(rows - keys).square().sum(-1) if euclidean else (rows * keys).sum(-1)


def embedding_of(model: nn.Module) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    """The layers of d (Eq. 5)."""
    conv, norm = (m for m in model.align.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d))
    return conv, norm


def slope_of(model: nn.Module) -> float:
    return LEAKY_SLOPE if model.config["name"] == "dn4" else 0.0


def _block(block: nn.Module, x: Tensor, pool: bool = True, slope: float = 0.0) -> Tensor:
    x = block.norm(block.conv(x))
    x = F.leaky_relu(x, slope) if slope else F.relu(x)
    return F.max_pool2d(x, 2) if pool else x


def encode(model: nn.Module, images: Tensor) -> Tensor:
    x = (images - model.encoder.mean) / model.encoder.std
    for block in model.encoder.backbone:
        x = _block(block, x, block.pool, slope_of(model))
    return x


def _relation(model: nn.Module, support: Tensor, query: Tensor) -> Tensor:
    """The comparator's input for every pair, [P * C, ...]."""
    relate = model.relate
    match model.config["name"]:
        case "relationnet":
            return torch.cat(pairs(support.mean(1) * model.align.shots, query), 1)
        case "pabn":
            a, b = (x.flatten(2) for x in pairs(support.mean(1), query))
            z = (a @ b.mT / a.shape[2]).flatten(1)
            return F.normalize(z.sign() * (z.abs() + ROOT_EPSILON).sqrt())
        case "lrpabn":
            a, b = pairs(model.align.map(support.mean(1).flatten(2)).view_as(support[:, 0]), query)
            return (relate.u_norm(relate.u(a)) * relate.v_norm(relate.v(b))).mean((2, 3))
    conv, norm = embedding_of(model)
    embedded = F.leaky_relu(norm(conv(torch.cat([query, support.flatten(0, 1)]))), LEAKY_SLOPE)
    key = embedded[len(query) :].unflatten(0, support.shape[:2])
    a, b = pairs(tomm(embedded[: len(query)], key, support), query)
    return F.relu(relate.u_norm(relate.u(a))) * F.relu(relate.v_norm(relate.v(b)))


def places(side: int, like: Tensor) -> Tensor:
    """What BiTOMM knows of each position of a map: y, |x| and y², from -1 to 1. [side², 3]"""
    steps = (2 * torch.arange(side, device=like.device) + 1) / side - 1
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    return torch.stack([y, x.abs(), y * y], -1).flatten(0, 1).to(like.dtype)


def refine(layer: nn.Module, x: Tensor) -> Tensor:
    """BiTOMM's layer of self-attention on tokens [N, n, c], with PyTorch's own attention."""
    attention = layer.self_attn
    projected = F.linear(layer.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
    heads = projected.unflatten(-1, (3, attention.heads, -1)).permute(2, 0, 3, 1, 4)
    x = x + attention.out_proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
    return x + layer.linear2(F.gelu(layer.linear1(layer.norm2(x))))


def bitomm_parts(model: nn.Module, maps: Tensor) -> tuple[list[Tensor], Tensor]:
    """[N, c, h, h] -> keys and values [N, n, c] with weights [N, n], and a summary [N, c]."""
    tokens = refine(model.refine, maps.flatten(2).mT + model.place(places(maps.shape[-1], maps)))
    tokens = model.norm(tokens.flatten(0, 1)).view_as(tokens)
    weights = model.weigh(tokens)[..., 0].float().softmax(-1)
    keys = F.normalize(model.key(tokens), dim=-1) * (model.log_sharpness / 2).exp()
    values = F.normalize(model.value(tokens), dim=-1)
    return [keys, values, weights], (weights[..., None] * tokens).sum(1)


def rebuilding_errors(rebuilt: list[Tensor], sources: list[Tensor]) -> Tensor:
    """How badly each of A images is rebuilt from each of B sets of keys and values -> [A, B]"""
    (queries, targets, weights), (keys, values, _) = rebuilt, sources
    attention = torch.einsum("aic,bjc->abij", queries, keys).softmax(-1)
    squares = (attention @ values - targets[:, None]).square().sum(-1)
    return (squares * weights[:, None]).sum(-1)


def all_pairs(model: nn.Module, maps: Tensor) -> tuple[Tensor, Tensor]:
    """BiTOMM's logits [N, N] of each map against each, and the maps' summaries."""
    parts, summaries = bitomm_parts(model, maps)
    distances = rebuilding_errors(parts, parts)
    return -model.log_temperature.exp() * (distances + distances.T) / 2, summaries


def _bitomm(model: nn.Module, support: Tensor, query: Tensor) -> Tensor:
    shots, queries = (bitomm_parts(model, maps)[0] for maps in (support.flatten(0, 1), query))
    classes = [x.unflatten(0, support.shape[:2]).flatten(1, 2) for x in shots]
    of_shots = rebuilding_errors(shots, queries).unflatten(0, support.shape[:2]).mean(1).T
    return -model.log_temperature.exp() * (rebuilding_errors(queries, classes) + of_shots) / 2


def logits(model: nn.Module, support: Tensor, query: Tensor) -> Tensor:
    """BiTOMM, or a model of Table IX. Images [C, K, 3, H, W] and [P, 3, H, W] -> [P, C]"""
    ways, shots = support.shape[:2]
    features = encode(model, torch.cat([support.flatten(0, 1), query]))
    support, query = features[: ways * shots].unflatten(0, (ways, shots)), features[ways * shots :]

    match model.config["name"]:
        case "protonet":
            return -(support.mean(1) - query[:, None]).square().sum(2).mean((2, 3))
        case "matchingnet":
            cosines = F.cosine_similarity(support.flatten(2), query.flatten(1)[:, None, None], -1)
            return (COSINE_SCALE * cosines).exp().mean(2).log()
        case "bitomm":
            return _bitomm(model, support, query)
        case "dn4":
            rows = F.normalize(query.flatten(2), dim=1).mT
            classes = F.normalize(support.transpose(1, 2).flatten(2), dim=1)
            return torch.stack([(rows @ c).topk(NEIGHBOURS).values.sum((1, 2)) for c in classes], 1)

    score, x = model.score, _relation(model, support, query)
    if x.dim() == 4:
        x = _block(score.block2, _block(score.block1, x))
    return score.output(F.relu(score.hidden(x.flatten(1)))).view(len(query), ways)
