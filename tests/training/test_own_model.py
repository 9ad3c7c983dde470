"""A model of one's own: a FewShotModel, or a plain module with whatever PyTorch allows in one."""

import copy
import importlib
import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toan
from tests.training.helpers import (
    EPISODE,
    SIZE,
    assert_same_training,
    data_parallel,
    keywords,
    read_metrics,
    stop_after,
)
from toan import InputError, runs
from toan.models import MODELS

RECIPES = ["paper", "fast", "pairs"]


class Mine(toan.FewShotModel):
    def __init__(self, encoder="conv4", *, temperature=0.1, unit=True):
        super().__init__(encoder)
        self.temperature, self.unit = temperature, unit

    def logits(self, support, labels, query, ways):
        prototypes = toan.class_means(support, labels, ways).flatten(1)
        if self.unit:
            prototypes = prototypes / prototypes.norm(dim=1, keepdim=True)
        return query.flatten(1) @ prototypes.T / self.temperature


class Plain(nn.Module):
    image_size = SIZE

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 8)

    def encode(self, images):
        return self.layer(images.mean((2, 3)))

    def compare(self, support, labels, query):
        members = F.one_hot(labels).T.float()
        return -torch.cdist(query, members @ support / members.sum(1, keepdim=True))

    def forward(self, support, labels, query):
        return self.compare(self.encode(support), labels, self.encode(query))


def build(model_class=Mine, **options):
    torch.manual_seed(0)
    return toan.create_model(model_class, image_size=SIZE, **options)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_subclass_gets_the_built_in_models_settings(data, tmp_path, recipe):
    settings = keywords(recipe=recipe)
    own = toan.train(build(), data, out=tmp_path / "own", **settings)
    ours = toan.train("cosine", data, out=tmp_path / "ours", image_size=SIZE, **settings)
    assert runs.read_config(own.path)["training"] == runs.read_config(ours.path)["training"]
    assert (runs.read_config(own.path)["training"]["pretrain"] > 0) == (recipe == "fast")


@pytest.mark.parametrize("recipe", ["fast", "pairs"])
def test_a_plain_module_gets_the_full_rate_unless_it_is_declared_trained(data, tmp_path, recipe):
    for pretrain, rate in [(None, 0.0075), (0, 0.0015)]:
        settings = keywords(recipe=recipe, pretrain=pretrain)
        run = toan.train(Plain(), data, out=tmp_path / str(rate), **settings)
        assert runs.read_config(run.path)["training"]["lr"] == rate


@pytest.fixture
def source(tmp_path):
    """A user's file, which imports another beside it, and leaves a trace when it is run."""
    (tmp_path / "beside_mine.py").write_text("import toan\n")
    lines = ["import pathlib", "from beside_mine import toan", inspect.getsource(Mine)]
    lines.append("pathlib.Path(__file__).with_name('was run').touch()")
    (tmp_path / "mine.py").write_text("\n".join(lines))
    return tmp_path / "mine.py"


def test_the_commands_take_a_class_in_a_file(toan, data, source, tmp_path):
    run, model = tmp_path / "run", f"{source}:Mine"
    train = ["train", data, *EPISODE, "--image-size", SIZE, "--val-episodes", 0, "--model", model]
    options = ["--option", "temperature=0.5", "--option", "unit=false"]
    toan(*train, *options, "--out", tmp_path / "whole", "--episodes", 3).ok()
    toan(*train, *options, "--out", run, "--episodes", 2).ok()
    assert runs.read_config(run)["model"].items() >= {"temperature": 0.5, "unit": False}.items()

    (tmp_path / "was run").unlink()
    assert "mine.py" not in (run / "config.json").read_text()
    toan("train", data, "--out", run, "--resume").fails("--model FILE.py:Mine")
    assert not (tmp_path / "was run").exists()
    toan(*train, "--out", run, "--resume", "--option", "temperature=2").fails("the run has 0.5")
    toan(*train, "--out", run, "--resume", "--model", "toan").fails("toan, but the run has Mine")
    toan(*train, "--out", run, "--resume", "--episodes", 3).ok()
    assert_same_training(run, tmp_path / "whole")
    assert (
        "accuracy" in toan("evaluate", run, data, *EPISODE, "--episodes", 2, "--model", model).out
    )

    toan(*train, "--out", tmp_path / "tuned", "--init", run, "--episodes", 1).ok()
    assert runs.read_config(tmp_path / "tuned")["model"] == runs.read_config(run)["model"]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("absent.py:Mine", "there is no file absent.py"),
        ("{}:Other", "no subclass of torch.nn.Module called Other"),
        ("absent_module:Mine", "there is no module absent_module"),
        ("{}", "must be one of toan"),
    ],
)
def test_a_class_that_is_not_there(train, source, model, words):
    train("--model", model.format(source)).fails(words)


def test_a_changed_class_does_not_resume(data, tmp_path, monkeypatch):
    toan.train(Mine, data, out=tmp_path / "run", image_size=SIZE, **keywords())
    logits = Mine.logits
    monkeypatch.setattr(Mine, "logits", lambda *arguments: -logits(*arguments))
    with pytest.raises(InputError, match=r"weights\.safetensors"):
        toan.train(Mine, data, out=tmp_path / "run", resume=True, episodes=8)


class WithCriterion(Mine):
    def criterion(self, logits, labels):
        return 1000 + F.cross_entropy(logits, labels)


class WithLoss(Mine):
    def loss(self, *episode):
        return 1000 + super().loss(*episode)


class BiTOMMWithLoss(MODELS["bitomm"]):
    def loss_and_logits(self, *episode):
        loss, logits = super().loss_and_logits(*episode)
        return 1000 + loss, logits


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model_class", [WithCriterion, WithLoss, BiTOMMWithLoss])
def test_every_recipe_minimises_the_models_own_loss(data, tmp_path, recipe, model_class):
    run = toan.train(build(model_class), data, out=tmp_path / "run", **keywords(recipe=recipe))
    assert 1000 < read_metrics(run.path)[-1]["loss"] < 1100


class Indifferent(MODELS["bitomm"]):
    def logits(self, *episode):
        return 0 * super().logits(*episode)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("change", ["logits", "hook"])
def test_no_recipe_skips_a_change_to_a_built_in_model(data, tmp_path, recipe, change):
    model = build(Indifferent if change == "logits" else "bitomm")
    if change == "hook":
        model.register_forward_hook(lambda _, __, logits: 0 * logits)
    run = toan.train(model, data, out=tmp_path / "run", **keywords(recipe=recipe))
    assert read_metrics(run.path)[-1]["accuracy"] == pytest.approx(100 / 3)


def test_a_plain_modules_all_pairs_is_used(data, tmp_path):
    class Quick(Plain):
        def all_pairs(self, features):
            calls.append(len(features))
            return -torch.cdist(features, features), features

    calls = []
    toan.train(Quick(), data, out=tmp_path / "run", **keywords(recipe="pairs"))
    assert calls == [3 * 3] * 6


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_querys_place_says_nothing_of_its_class(data, tmp_path, recipe):
    class Blind(Plain):
        def forward(self, support, labels, query):
            places = torch.arange(len(query)) * 3 // len(query)
            return F.one_hot(places, 3) + 0 * self.layer.bias.sum()

    settings = keywords(recipe=recipe, episodes=40, log_every=40, val_episodes=0)
    run = toan.train(Blind(), data, out=tmp_path / "run", **settings)
    assert read_metrics(run.path)[-1]["accuracy"] < 50


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_auxiliary_loss_gets_the_training_classes(tmp_path, recipe):
    class Named(Plain):
        def encode(self, images):
            return torch.cat([images[:, 0, 0, :1], super().encode(images)], 1)

        def auxiliary_loss(self, features, classes):
            seen.append((features[:, 0], classes))
            return 1000

    def image(red):
        return torch.cat([torch.full((1, SIZE, SIZE), red / 255), torch.rand(2, SIZE, SIZE)])

    seen, names = [], "abcdefgh"
    images = [(image(10 * red), name) for red, name in enumerate(names) for _ in range(3)]
    split = {"train": list("hgfed"), "test": list("abc")}
    settings = keywords(recipe=recipe, augment=False, split=split)
    run = toan.train(Named(), images, out=tmp_path / "run", **settings)
    assert read_metrics(run.path)[-1]["loss"] > 1000
    reds, classes = map(torch.cat, zip(*seen, strict=True))
    assert torch.equal((reds * 25.5).round().long(), 3 + classes)  # "d" is the first of them


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_part_frozen_by_hand_keeps_its_statistics(data, tmp_path, recipe):
    frozen = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, affine=False))
    free = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4))
    model = build(backbone=nn.Sequential(frozen.requires_grad_(False), free))
    before = copy.deepcopy(frozen.state_dict())
    toan.train(model, data, out=tmp_path / "run", **keywords(recipe=recipe, val_episodes=0))
    torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)
    assert free[1].num_batches_tracked > 0


class Unusual(Plain):
    """A lazy layer, a mask of infinities, and extra state that training depends on."""

    def __init__(self):
        super().__init__()
        self.layer, self.steps = nn.LazyLinear(8), 0
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, *episode):
        if self.training:
            self.steps += 1
        return super().forward(*episode) * (1 + self.steps)

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def test_lazy_layers_and_extra_state_train_resume_and_load(data, tmp_path):
    settings = keywords(val_episodes=0)
    whole = toan.train(Unusual(), data, out=tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        toan.train(Unusual(), data, out=tmp_path / "run", on_log=stop_after(2), **settings)
    run = toan.train(Unusual(), data, out=tmp_path / "run", resume=True)
    assert_same_training(run.path, whole.path)
    assert toan.load(run, model=Unusual()).steps == 6


def test_half_precision_weights_are_refused(data, tmp_path):
    with pytest.raises(InputError, match=r"float16 weights.*precision='bfloat16'"):
        toan.train(build().half(), data, out=tmp_path / "run", **keywords())


@pytest.mark.parametrize("wrap", [data_parallel, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_model_makes_the_run_of_the_model_inside(data, tmp_path, wrap):
    settings = keywords(recipe="pairs", episodes=2, val_episodes=0)
    bare = toan.train(build("bitomm"), data, out=tmp_path / "bare", **settings)
    run = toan.train(wrap(build("bitomm")), data, out=tmp_path / "run", **settings)
    assert_same_training(run.path, bare.path)


def read_a_missing_file(*_):
    open("/nonexistent/attributes.npy")  # noqa: SIM115


@pytest.mark.parametrize(
    ("on_log", "error"),
    [(stop_after(1), KeyboardInterrupt), (read_a_missing_file, FileNotFoundError)],
)
def test_a_module_whose_training_was_cut_short_knows_its_split(data, tmp_path, on_log, error):
    model = Plain()
    with pytest.raises(error):
        toan.train(model, data, out=tmp_path / "run", on_log=on_log, **keywords())
    assert not model.training
    result = toan.evaluate(model, data, ways=3, queries=2, episodes=2)
    assert (result.part, result.classes) == ("test", 5)


def test_the_models_own_oserror_is_not_blamed_on_the_disk(data, tmp_path):
    model = Plain()
    model.register_forward_hook(read_a_missing_file)
    with pytest.raises(FileNotFoundError, match=r"attributes\.npy"):
        toan.train(model, data, out=tmp_path / "run", **keywords())
    assert runs.origin(model) is None  # it has learned nothing, so may start again from scratch


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("switch", ["float64", "no_grad", "inference_mode"])
def test_global_switches_do_not_change_the_run(data, tmp_path, recipe, switch):
    settings = keywords(recipe=recipe, episodes=3, val_episodes=0)
    models = build("bitomm"), build("bitomm")
    expected = toan.train(models[0], data, out=tmp_path / "usual", **settings)
    try:
        if switch == "float64":
            torch.set_default_dtype(torch.float64)
        with torch.set_grad_enabled(switch != "no_grad"):
            train = torch.inference_mode()(toan.train) if switch == "inference_mode" else toan.train
            run = train(models[1], data, out=tmp_path / "run", **settings)
    finally:
        torch.set_default_dtype(torch.float32)
    weights = [runs.read_weights(r.path)[0] for r in (run, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_weights_that_training_only_spoils_are_handed_back(data, tmp_path, recipe, capsys):
    class Perverse(Plain):
        """Its first update turns its logits round."""

        def __init__(self):
            super().__init__()
            self.sign = nn.Parameter(torch.tensor([1e-6]))

        def compare(self, *episode):
            return self.sign * super().compare(*episode)

        def loss(self, *episode):
            return self.sign.sum()

    model, lines = Perverse(), []
    before = copy.deepcopy(model.state_dict())
    settings = keywords(recipe=recipe, on_log=lines.append, val_every=3)
    run = toan.train(model, data, out=tmp_path / "run", **settings)
    assert "keeps the weights that it started from" in capsys.readouterr().err
    assert run.best_episode == 0
    assert run.val_accuracy > 50 > lines[-1]["val_accuracy"]
    assert [line["episode"] for line in lines] == [1, 2, 3, 4, 5, 6]
    for kept in (model, toan.load(run, model=Perverse)):
        torch.testing.assert_close(kept.state_dict(), before, rtol=0, atol=0)


def test_a_module_resumes_although_an_idle_argument_has_changed(data, tmp_path):
    class Cached(Mine):
        def __init__(self, *, cache="a", margin=float("nan"), temperature=0.1):
            super().__init__(temperature=temperature)

    out = tmp_path / "run"
    toan.train(build(Cached), data, out=out, **keywords(episodes=1, val_episodes=0))
    with pytest.raises(InputError, match="computes something else"), pytest.warns(UserWarning):
        toan.train(build(Cached, temperature=1.0), data, out=out, resume=True, episodes=2)
    with pytest.warns(UserWarning, match=r"changed: --cache is b, but the run has a$"):
        assert toan.train(build(Cached, cache="b"), data, out=out, resume=True, episodes=2)


def test_each_file_imports_its_own_neighbours(toan, data, tmp_path, monkeypatch):
    """Both versions have the same names, and a third heads.py is in the working folder."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "heads.py").write_text("POWER = 'of neither'")
    importlib.import_module("heads")
    flags = [*EPISODE, "--episodes", 2]
    for power in (1, 2):
        (folder := tmp_path / f"v{power}").mkdir()
        (folder / "heads.py").write_text(f"POWER = {power}")
        (folder / "model.py").write_text(
            "import toan\n"
            "from heads import POWER\n"
            "class Net(toan.FewShotModel):\n"
            "    def logits(self, support, labels, query, ways):\n"
            "        import heads\n"
            f"        assert POWER == heads.POWER == {power}\n"
            "        gaps = query[:, None] - toan.class_means(support, labels, ways)\n"
            "        return -gaps.abs().pow(POWER).mean((2, 3, 4))\n"
        )
        model = ["--model", f"{folder}/model.py:Net", "--image-size", SIZE]
        toan("train", data, "--out", tmp_path / f"run{power}", *model, *flags).ok()
    models = [word for n in (1, 2) for word in ("--model", f"{tmp_path}/v{n}/model.py:Net")]
    table = ["table", data, tmp_path / "run1", tmp_path / "run2", *flags, "--shots", 1, 2]
    assert "run2" in toan(*table, *models).ok().out
    toan(*table, *models[:2]).fails("run2", "computes something else")
