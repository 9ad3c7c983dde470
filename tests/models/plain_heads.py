"""The later papers' logits, each for one class's shots [K, c, h, w] and one query [c, h, w]."""

import math

import torch
import torch.nn.functional as F


def rows(maps):
    """One row for each position of each map."""
    return maps.movedim(-3, -1).flatten(0, -2)


def attend(query, key, value):
    return (query @ key.T / math.sqrt(key.shape[1])).softmax(1) @ value


def pcm(model, shots, query):
    def bilinear(x):
        pooled = rows(x).T @ rows(x)
        return pooled / pooled.norm()

    c, layers = len(query), model.mapping[::2]
    weights = [(conv.weight[..., 0].chunk(c), conv.bias.chunk(c)) for conv in layers]
    pieces = []
    for t, x in enumerate(c * torch.stack([bilinear(shot) for shot in shots]).mean(0)):
        for depth, (weight, bias) in enumerate(weights):
            x = weight[t] @ (F.elu(x) if depth else x) + bias[t]
        pieces.append(x)
    return (torch.stack(pieces) * bilinear(query)).sum()


def covamnet(model, shots, query):
    x = rows(query) - rows(query).mean(0)
    return model.score.weight[0] @ (x @ torch.cov(rows(shots).T, correction=0) @ x.T).diag()


def frn(model, shots, query):
    """The paper's Eq. 8, which inverts a matrix of positions where the model's is of channels."""
    c = len(query)
    s, q = (rows(x) / math.sqrt(c if c > 64 else 1) for x in (shots, query))
    ridge = len(s) * (model.alpha.exp() / c + 1e-6)
    inverse = (s @ s.T + ridge * torch.eye(len(s), dtype=s.dtype)).inverse()
    rebuilt = model.beta.exp() * q @ s.T @ inverse @ s
    return -model.gamma * (q - rebuilt).square().sum() / len(q)


def crosstransformers(model, shots, query):
    s, q = rows(shots), rows(query)
    prototype = attend(model.key(q), model.key(s), model.value(s))
    return -(prototype - model.value(q)).square().sum() / len(q)


def bifrn(model, shots, query, mean_shots):
    layer, attention = model.refine, model.refine.self_attn

    def fsrm(x):
        x = rows(x) + model.positions
        inputs = F.linear(layer.pre_norm(x), attention.in_proj_weight).chunk(3, 1)
        x = layer.norm1(x + attention.out_proj(attend(*inputs)))
        return layer.norm(x + layer.linear2(F.gelu(layer.linear1(x))))

    sq, sk, sv = model.project(torch.cat([fsrm(shot) for shot in shots])).chunk(3, 1)
    qq, qk, qv = model.project(fsrm(query)).chunk(3, 1)
    of_query = (attend(qq, sk, sv) - qv).square().sum()
    of_shots = (attend(sq, qk, qv) - sv).square().sum() * mean_shots / len(shots)
    distance = model.weights[0] * of_query + model.weights[1] * of_shots
    return -model.temperature * distance / query.numel()


def bitomm(model, classes, query):
    """All the logits [P, C] at once, since the images share a batch norm."""
    layer, attention = model.refine, model.refine.self_attn
    centres = (torch.arange(query.shape[-1], dtype=query.dtype) + 0.5) / query.shape[-1] * 2 - 1
    places = torch.stack([torch.stack([y, abs(x), y * y]) for y in centres for x in centres])

    def refine(x):
        x = rows(x) + model.place(places)
        inputs = F.linear(layer.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        heads = zip(*(part.chunk(2, 1) for part in inputs.chunk(3, 1)), strict=True)
        x = x + attention.out_proj(torch.cat([attend(*head) for head in heads], 1))
        return x + layer.linear2(F.gelu(layer.linear1(layer.norm2(x))))

    def error(image, source):
        keys, values = (F.normalize(project(source)) for project in (model.key, model.value))
        cosines = F.normalize(model.key(image)) @ keys.T
        rebuilt = (model.log_sharpness.exp() * cosines).softmax(1) @ values
        squares = (rebuilt - F.normalize(model.value(image))).square().sum(1)
        return squares @ model.weigh(image)[:, 0].softmax(0)

    tokens = model.norm(torch.cat([refine(x) for x in torch.cat([*classes, query])]))
    *classes, query = tokens.unflatten(0, (-1, len(places))).split([*map(len, classes), len(query)])
    distances = [
        error(q, shots.flatten(0, 1)) + sum(error(shot, q) for shot in shots) / len(shots)
        for q in query
        for shots in classes
    ]
    return -model.log_temperature.exp() * torch.stack(distances) / 2


HEADS = {head.__name__: head for head in (pcm, covamnet, frn, crosstransformers, bifrn)}
