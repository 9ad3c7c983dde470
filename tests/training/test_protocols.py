"""Other papers' protocols: one's own optimiser, schedule and augmentation, crops and validation."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import toan
from tests.training.helpers import SIZE, assert_same_training, keywords, read_metrics, stop_after
from toan import InputError, runs
from toan.data import EpisodeSampler, load_images, open_dataset
from toan.runtime.packing import pack, unpack
from toan.training.augment import random_crop


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr, momentum=0.9, nesterov=True, weight_decay=5e-4)


def steps(optimizer):
    return lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.1)


def noisy(images):
    """It draws from all three generators."""
    return images * torch.rand_like(images) ** (random.random() * np.random.rand())


def model(name="protonet"):
    torch.manual_seed(0)
    return toan.create_model(name, image_size=SIZE)


def test_it_is_the_textbook_loop_with_the_users_functions(data, tmp_path):
    lines, ours, theirs = [], model(), model()
    functions = {"optimizer": sgd, "scheduler": steps, "augment": lambda images: images.flip(-2)}
    settings = keywords(val_episodes=0, clip=0)
    run = toan.train(ours, data, out=tmp_path / "run", on_log=lines.append, **functions, **settings)

    images = load_images(open_dataset(data), runs.read_config(run.path)["split"]["train"], SIZE)
    optimizer = sgd(theirs.parameters())
    scheduler = steps(optimizer)
    for support, query, labels in map(EpisodeSampler(images, 3, 1, 2, seed=0).episode, range(6)):
        optimizer.zero_grad()
        theirs.loss(support.flip(-2), None, query.flip(-2), labels).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert [line["lr"] for line in lines] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert lines == list(map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines()))


def test_the_users_optimiser_alone_follows_the_recipes_schedule(data, tmp_path):
    run = toan.train(model(), data, out=tmp_path / "run", optimizer=sgd, **keywords(halve_every=2))
    assert [line["lr"] for line in read_metrics(run.path)] == [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]


class Counting(torch.optim.SGD):
    """It keeps state in its groups, and in Python's numbers, as some optimisers do."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                state = self.state[p]
                state["history"] = (*state.get("history", ()), group["count"])
                p.data -= group["lr"] * p.grad / sum(state["history"])


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=7)


@pytest.mark.parametrize(
    ("recipe", "functions"),
    [
        ("paper", {"optimizer": sgd, "scheduler": steps, "augment": noisy}),
        ("paper", {"optimizer": torch.optim.AdamW, "scheduler": one_cycle}),
        ("paper", {"optimizer": Counting}),
        ("fast", {"optimizer": sgd, "scheduler": steps}),
        ("pairs", {"scheduler": steps, "augment": noisy}),
    ],
)
def test_resuming_is_exact(data, tmp_path, recipe, functions):
    settings = keywords(recipe=recipe, resume=True, resize=SIZE + 3, **functions)
    whole = toan.train(model(), data, out=tmp_path / "whole", **settings)
    for episode in (2, 4):
        with pytest.raises(KeyboardInterrupt, match=f"episode {episode + 1}"):
            toan.train(model(), data, out=tmp_path / "run", on_log=stop_after(episode), **settings)
    run = toan.train(model(), data, out=tmp_path / "run", **settings)
    assert_same_training(run.path, whole.path)
    assert read_metrics(run.path) == read_metrics(whole.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": None}, r"toan.train\(…, optimizer=…\)"),
        ({"augment": noisy}, "your own augment: the run has its recipe's"),
        ({"optimizer": torch.optim.Adam}, "its class is Adam, but the run's is SGD"),
        ({"optimizer": lambda p: sgd(p, 0.2)}, "its lr is 0.2, but the run's is 0.1"),
        ({"scheduler": lambda o: lr_scheduler.StepLR(o, 1)}, "another scheduler: after 3 updates"),
    ],
)
def test_resuming_with_other_functions_is_refused(data, tmp_path, change, message):
    settings = keywords(optimizer=sgd, scheduler=steps, episodes=3, val_episodes=0, resume=True)
    toan.train(model(), data, out=tmp_path / "run", **settings)
    with pytest.raises(InputError, match=message):
        toan.train(model(), data, out=tmp_path / "run", **settings | change | {"episodes": 6})
    assert runs.read_config(tmp_path / "run")["training"]["episodes"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "sgd"}, "optimizer must be a function, such as lambda"),
        ({"optimizer": list}, "must return a torch.optim.Optimizer, got list"),
        ({"optimizer": sgd, "lr": 0.1}, "leave out lr"),
        ({"scheduler": steps, "halve_every": 2}, "leave out halve_every"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, "takes no metric"),
        ({"augment": lambda images: images[0]}, r"float images \[9, 3, 24, 24\], got"),
        ({"augment": lambda images: (images - 0.5) / 0.05}, "augment's result"),
        ({"on_log": "wandb"}, "on_log must be a function"),
        ({"resize": SIZE - 1}, f"at least the model's image size, {SIZE}"),
        ({"val_ways": 6}, "val classes.*6-way"),
    ],
)
def test_what_does_not_fit_is_named(data, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toan.train(model(), data, out=tmp_path / "run", **keywords(**settings))
    assert not (tmp_path / "run").exists()


def test_validation_has_episodes_of_its_own_shape_on_the_centre(data, tmp_path):
    shape = {"ways": 4, "shots": 3, "queries": 1}
    validation = {f"val_{name}": value for name, value in shape.items()}
    settings = keywords(**validation, val_episodes=30, resize=SIZE + 8)
    run = toan.train(model(), data, out=tmp_path / "run", **settings)
    result = toan.evaluate(run, data, classes="val", episodes=30, device="cpu", **shape)
    assert result.accuracy == run.val_accuracy


def test_with_resize_training_sees_random_crops_and_validation_the_centre(data, tmp_path):
    seen, net = {True: [], False: []}, model()
    net.encoder.register_forward_pre_hook(lambda layer, args: seen[layer.training].append(args[0]))
    run = toan.train(net, data, out=tmp_path / "run", **keywords(resize=SIZE + 1))

    def corners_of(images, part):
        """Where each image lies in the larger image that it is a crop of."""
        classes = runs.read_config(run.path)["split"][part]
        whole = torch.tensor(load_images(open_dataset(data), classes, SIZE + 1).images) / 255
        crops = whole.unfold(1, SIZE, 1).unfold(2, SIZE, 1).flatten(0, 2).flatten(1)
        distances, rows = torch.cdist(images.flatten(1), crops, p=torch.inf).min(1)
        assert distances.max() < 1e-6
        return set((rows % 4).tolist())

    assert corners_of(torch.cat(seen[True]), "train") == {0, 1, 2, 3}
    assert len(corners_of(seen[False][0], "val")) == 1


def test_the_protocol_in_the_docs_runs(data, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    code = page.partition("### Another paper's protocol")[2].split("```")[1].removeprefix("python")
    smaller = keywords(episodes=2, shots=2, image_size=32, resize=36, split=None)

    def train(model, _, *, out, train=toan.train, **settings):
        return train(model, data, out=tmp_path / out, **settings | smaller)

    monkeypatch.setattr(toan, "train", train)
    exec(code, {"toan": toan})
    assert "'val_accuracy'" in capsys.readouterr().out


def test_random_crop():
    images = torch.rand(2, 3, 6, 6)
    crops = random_crop(images, torch.tensor([[0, 2], [4, 3]]), 4)
    assert torch.equal(crops, torch.stack([images[0, :, :4, 2:], images[1, :, 1:5, :4]]))


class Flipped(torch.utils.data.Dataset):
    def __init__(self):
        self.images = torch.rand(16, 3, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return 48

    def __getitem__(self, index):
        image = self.images[index // 3, index % 3]
        return image.flip(-1) if random.random() < 0.5 else image, index // 3


def test_a_datasets_random_transform_is_drawn_afresh_and_resumes(tmp_path):
    seen, net, settings = [], model(), keywords(episodes=12, val_episodes=0, resume=True)
    net.encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    toan.train(net, Flipped(), out=tmp_path / "whole", **settings)
    assert len(torch.cat(seen[:12]).unique(dim=0)) > 6 * 3  # the training images

    with pytest.raises(KeyboardInterrupt):
        toan.train(model(), Flipped(), out=tmp_path / "run", on_log=stop_after(4), **settings)
    toan.train(model(), Flipped(), out=tmp_path / "run", **settings)
    assert_same_training(tmp_path / "run", tmp_path / "whole")


def test_packing_keeps_types_and_refuses_objects():
    state = {0: (1, 2.5, None), "list": ["a", True, {"tensor": 0}], (1, 2): float("inf")}
    assert unpack("state", pack("state", state)) == state
    assert unpack("state", pack("state", [torch.ones(()), torch.zeros(())])) == [1, 0]
    with pytest.raises(InputError, match="holds a set"):
        pack("state", {"seen": {1}})
