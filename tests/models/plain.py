"""Each model as its paper states it: loops over classes and shots, on stock PyTorch layers.

Only the weights come from the model under test.
"""

from functools import partial

import torch
import torch.nn.functional as F

from .plain_heads import HEADS, bitomm


def block(layers, x, padding, pool, slope=0.0):
    x = F.conv2d(x, layers.conv.weight, layers.conv.bias, padding=padding)
    x = F.leaky_relu(layers.norm(x), slope)
    return F.max_pool2d(x, 2) if pool else x


def encode(model, images):
    x, layers = 2 * images - 1, model.encoder.backbone
    if model.config["name"] == "bifrn":
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
        x = (images - mean) / std
    if model.config["backbone"].startswith("conv4"):
        for i, layer in enumerate(layers):
            x = block(layer, x, 1, i < 3 or model.config["backbone"] == "conv4")
        return x
    if model.config["backbone"] == "resnet12":
        for layer in layers:
            y = block(layer.blocks[1], block(layer.blocks[0], x, 1, False, 0.1), 1, False, 0.1)
            y = layer.norm(layer.conv(y)) + layer.skip_norm(layer.skip(x))
            x = F.max_pool2d(F.leaky_relu(y, 0.1), 2)
        return x
    if model.config["backbone"].startswith("resnet"):
        x = layers[0](x)
        for i in (1, 3, 5, 6):
            norm, _, first, second, last = layers[i].branch
            y = block(first, F.leaky_relu(norm(x), 0.2), 1, False, 0.2)
            x = last(block(second, y, 1, False, 0.2)) + layers[i].skip(x)
            x = F.max_pool2d(x, 2) if i < 5 else x
        return F.leaky_relu(x, 0.2)
    dn4 = model.config["name"] in ("dn4", "covamnet")
    for i in range(4):
        x = block(layers[i], x, int(dn4 or i >= 2), i < 2, 0.2 * dn4)
    return x.mean((2, 3), keepdim=True) if model.config["name"] == "cosine" else x


def tomm(model, query, support):
    """Eq. 5 and 6, before the mean: every support aligned to every query, [P, S, c, h, w]."""

    def d(layers, x):
        return F.leaky_relu(layers.norm(layers.conv(x)), 0.2)

    q, k = query, support
    if model.config["embedding"] == "shared":
        q, k = d(model.align.d, torch.cat([query, support])).split([len(query), len(support)])
    elif model.config["embedding"] == "separate":
        q, k = d(model.align.d_query, query), d(model.align.d, support)
    similarity = torch.einsum("pdi,sdj->psij", q.flatten(2), k.flatten(2)) / q.shape[1] ** 0.5
    aligned = torch.einsum("psij,scj->psci", similarity.softmax(-1), support.flatten(2))
    return aligned.unflatten(-1, query.shape[-2:])


def second_order(maps):
    """SoSN's power normalisation of each map's autocorrelation."""
    matrices = [x @ x.T for x in maps.flatten(2)]
    return torch.stack([2 / (1 + torch.exp(-100 * m / m.trace())) - 1 for m in matrices])


def regress(score, x):
    return score.output(F.relu(score.hidden(x.flatten(1))))


def loss_and_logits(model, support, labels, query, query_labels, trained_shots):
    name = model.config["name"]
    support, query = encode(model, torch.cat([support, query])).split([len(support), len(query)])
    ways, (queries, _, h, w) = int(labels.max()) + 1, query.shape
    if name in HEADS or name == "bitomm":
        classes = [support[labels == t] for t in range(ways)]
        if name == "bitomm":
            logits = bitomm(model, classes, query)
        else:
            head = HEADS[name]
            if name == "bifrn":
                head = partial(head, mean_shots=len(support) / ways)
            logits = torch.stack([head(model, s, q) for q in query for s in classes])
        return F.cross_entropy(logits.view(-1, ways), query_labels), logits.view(-1, ways)
    relate, score = model.relate, model.score

    if name == "toan" or name.endswith("+tomm"):
        aligned = tomm(model, query, support)
    else:
        aligned = support.expand(queries, *support.shape)
    classes = [aligned[:, labels == t] for t in range(ways)]  # each [P, K, c, h, w]
    prototypes = torch.stack([shots.mean(1) for shots in classes], 1)
    if name in ("relationnet", "relationnet+gpbp"):
        prototypes = prototypes * trained_shots
    if name == "lrpabn":
        prototypes = model.align.map(prototypes.flatten(3)).unflatten(3, (h, w))
    # One row for each (query, class) pair.
    a, b = prototypes.flatten(0, 1), query.repeat_interleave(ways, 0)

    def each_pair(x):
        return x.repeat_interleave(ways, 0)

    if name.startswith("protonet"):
        logits = -(a - b).square().sum(1).mean((1, 2))
    elif name == "cosine":
        logits = 30 * F.cosine_similarity(a.flatten(1), b.flatten(1))
    elif name.startswith("matchingnet"):
        cosines = [
            F.cosine_similarity(x.flatten(2), query.flatten(1)[:, None], -1) for x in classes
        ]
        logits = torch.stack([(30 * x).exp().mean(1).log() for x in cosines], 1)
    elif name == "dn4":
        q = F.normalize(query.flatten(2), dim=1)
        pools = [F.normalize(x[0].transpose(0, 1).flatten(1), dim=0) for x in classes]
        logits = torch.stack([(q.mT @ pool).topk(3).values.sum((1, 2)) for pool in pools], 1)
    elif name == "pabn":
        z = (a.flatten(2) @ b.flatten(2).mT).flatten(1) / (h * w)
        logits = regress(score, F.normalize(z / z.abs().clamp_min(1e-8).sqrt()))
    elif name == "lrpabn":
        u = relate.u_norm(relate.u(prototypes[0])).repeat(queries, 1, 1, 1)
        logits = regress(score, (u * each_pair(relate.v_norm(relate.v(query)))).mean((2, 3)))
    else:
        if "groups" in model.config:
            group = relate.group if model.config["grouping"] == "learned" else torch.clone
            u = F.relu(relate.u_norm(relate.u(group(a))))
            z = u * each_pair(F.relu(relate.v_norm(relate.v(group(query)))))
        elif name == "sosn":
            z = torch.stack([second_order(a), second_order(b)], 1)
        else:
            z = torch.cat([a, b], 1)
        padding = int(z.shape[-1] < 10)
        for layers in score.blocks if name == "sosn" else (score.block1, score.block2):
            z = block(layers, z, padding, True)
        logits = regress(score, z)
    logits = logits.view(queries, ways)

    if name.startswith(("protonet", "matchingnet", "dn4", "cosine")):
        return F.cross_entropy(logits, query_labels), logits
    loss = F.mse_loss(logits.sigmoid(), torch.eye(ways, dtype=logits.dtype)[query_labels])
    if model.config.get("alignment_loss") == "loss1":
        loss = loss + 0.001 * F.mse_loss(a, b)
    if model.config.get("alignment_loss") == "loss2":
        loss = loss + 0.001 / a.shape[1] * F.mse_loss(a.sum(1), b.sum(1))
    return loss, logits
