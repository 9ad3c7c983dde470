"""The model's record: a stored model loads as what it was, or not at all."""

import copy
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import toan
from tests.training.helpers import data_parallel
from toan import runs
from toan.errors import InputError
from toan.models import MODELS, as_few_shot, create_model
from toan.runs import record
from toan.runtime.packing import packed_state

FILE = Path("file")
SPLIT = {"source": "made up", "train": ["a", "b"], "val": ["c"], "test": ["d", "e"]}


class Proto(nn.Module):
    image_size = 8

    def __init__(self, temperature=1.0):
        super().__init__()
        self.embed, self.temperature = nn.Linear(192, 6), temperature

    def forward(self, support, labels, query):
        support, query = self.embed(support.flatten(1)), self.embed(query.flatten(1))
        members = nn.functional.one_hot(labels).to(support.dtype)
        means = members.T @ support / members.sum(0)[:, None]
        return -(query[:, None] - means).square().sum(-1) / self.temperature


def small(name="protonet", **options):
    torch.manual_seed(0)
    return create_model(name, image_size=24, **options)


def stored(model, **options):
    return json.loads(json.dumps(record.take(as_few_shot(model), **options)))


def save(run, module, **options):
    """A run folder of a module as it stands."""
    model = as_few_shot(module)
    config = {"format": runs.FORMAT, "model": model.config, "split": SPLIT}
    config |= {"training": {"episodes": 1, "seed": 0}, "data": {"cropped": False}}
    runs.write_json(run / runs.CONFIG, config)
    runs.write_weights(run, model, packed_state(module), {"val_accuracy": 50.0}, **options)
    return run


def test_the_probes_pixels_never_change():
    support, query = record.probe_episode(record.PROBE, 24)
    assert (support.shape, query.shape) == ((3, 2, 3, 24, 24), (3, 3, 24, 24))
    assert min(support.min(), query.min()) >= 0 and max(support.max(), query.max()) <= 1
    pinned = [support[0, 0, 0, 0, 0], support[2, 1, 1, 5, 17], query[2, 2, 23, 9]]
    assert [pixel.item() for pixel in pinned] == pytest.approx(
        [0.711755, 0.674897, 0.810566], abs=1e-6
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_probe_tells_rounding_from_a_change(name):
    torch.manual_seed(0)
    model = create_model(name)
    support, query = record.probe_episode(record.PROBE, 84)
    for layer in model.modules():
        layer.momentum = 1.0  # one pass then sets the running statistics, as training would
    with torch.no_grad():
        model(support, None, query)
        exact = copy.deepcopy(model).double().eval()(support.double(), None, query.double())
    taken = stored(model)
    error = (torch.tensor(taken["probe"]["logits"]) - exact).abs().max()
    assert error < 0.1 * record.FLOAT32_TOLERANCE * (exact.max() - exact.min())

    model.encoder.backbone.register_forward_hook(lambda layer, inputs, maps: maps.square())
    with pytest.raises(InputError, match="computes something else"):
        record.check(model, taken, FILE)


def test_precision_and_back_end_change_no_record():
    model = small("toan", bilinear_dim=16)
    expected = stored(model)
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu", torch.bfloat16):
            assert stored(small("toan", bilinear_dim=16, backend="reference")) == expected
    finally:
        torch.set_float32_matmul_precision(before)
    assert stored(model.double()) == expected
    record.check(model.bfloat16().float(), stored(model.bfloat16()), FILE)


def test_a_run_loads_into_a_half_precision_model(tmp_path):
    model = small("toan", bilinear_dim=16)
    half = runs.load(save(tmp_path, model), model=copy.deepcopy(model).bfloat16())
    assert torch.equal(half.score.output.weight, model.score.output.weight.bfloat16())


def test_recording_other_weights_leaves_no_trace():
    model, best = small(), small()
    nn.init.normal_(next(best.parameters()))
    before = copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    taken = stored(model, weights=best.state_dict())
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]
    assert (np.random.get_state()[1] == generators[2]).all()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    assert taken == stored(best) != stored(model)


def test_a_changed_model_does_not_load_as_the_stock_one(tmp_path):
    def changed():
        model = small()
        model.encoder.backbone.append(nn.AvgPool2d(3, 1, 1))
        return model

    save(tmp_path, changed())
    with pytest.raises(InputError, match=r"computes something else.*as it was built"):
        runs.load(tmp_path)
    assert not runs.load(tmp_path, model=changed()).training


def test_a_model_that_computes_something_else_is_refused_and_keeps_its_weights(tmp_path):
    class Ablation(Proto):
        pass

    save(tmp_path, Proto(temperature=2.0))
    runs.load(tmp_path, model=Ablation(temperature=2.0))  # it computes the same
    with pytest.raises(InputError, match=r"something else.*class Proto, and this one is Ablation"):
        runs.load(tmp_path, model=Ablation(temperature=3.0))
    other = Proto(temperature=2.1)
    before = other.embed.weight.clone()
    with pytest.raises(InputError, match="computes something else"):
        runs.load(tmp_path, model=other)
    assert torch.equal(other.embed.weight, before)
    assert runs.origin(other) is None
    runs.load_weights(tmp_path, other)
    assert torch.equal(other.embed.weight, runs.load(tmp_path, model=Proto(2.0)).embed.weight)


def test_a_run_without_a_probe_still_knows_its_arguments(tmp_path):
    weights, _ = runs.read_weights(save(tmp_path, small()))
    runs.write_tensors(tmp_path / runs.WEIGHTS, weights, {})
    runs.load(tmp_path, model=small())
    with pytest.raises(InputError, match="class protonet, and this one is matchingnet"):
        runs.load(tmp_path, model=small("matchingnet"))
    with pytest.raises(InputError, match="image_size=24, and this one has image_size=32"):
        runs.load(tmp_path, model=create_model("protonet", image_size=32))


def test_a_class_is_built_only_when_it_is_given(tmp_path):
    save(tmp_path, Proto())
    with pytest.raises(InputError, match=r"holds no code: pass --model FILE\.py:Proto"):
        runs.load(tmp_path)
    assert type(runs.load(tmp_path, model=Proto)) is Proto
    with pytest.raises(InputError, match=r"doesn't fit.*class Proto, and this one is Identity"):
        runs.load(tmp_path, model=nn.Identity)


class Head(toan.FewShotModel):
    """Writes no constructor."""

    def logits(self, support, labels, query, ways):
        return -(query[:, None] - toan.class_means(support, labels, ways)).abs().mean((2, 3, 4))


class Tuned(Head):
    def __init__(self, *, cache="a", margin=float("nan"), widths=(1, 2), by_shots={1: 2.0}):  # noqa: B006
        super().__init__("conv4", image_size=16)
        self.factor = sum((64,) + widths) * by_shots[1]  # noqa: RUF005
        self.register_buffer("scale", torch.tensor(10.03), persistent=False)

    def logits(self, *episode):
        return super().logits(*episode) * self.factor * self.scale


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        (lambda: Head(image_size=16), lambda: Head),
        (Tuned, lambda: Tuned),
        (lambda: Tuned(widths=(3, 4), by_shots={1: 5.0}), lambda: Tuned),
        (Tuned, lambda: Tuned(cache="b")),
        (Tuned, lambda: Tuned().bfloat16()),
        (lambda: create_model("protonet", image_size=24, pooled=True), lambda: None),
    ],
)
def test_an_unchanged_class_opens_its_run(tmp_path, saved, given):
    loaded = runs.load(save(tmp_path, model := saved()), model=given())
    assert getattr(loaded, "factor", None) == getattr(model, "factor", None)


def test_arguments_as_release_0_2_stored_them_rebuild_the_class(tmp_path):
    config = runs.read_config(save(tmp_path, Tuned(widths=(3, 4))))
    del config["model"]["literals"]
    config["model"]["since_removed"] = 1
    runs.write_json(tmp_path / runs.CONFIG, config)
    assert runs.load(tmp_path, model=Tuned).factor == 71 * 2


class Sums(Head):
    def logits(self, support, labels, query, ways):
        return super().logits(support if labels is None else 2 * support, labels, query, ways)


class OtherScores(Head):
    def scores(self, logits):
        return logits.sigmoid()


class OtherFeatures(Head):
    """Its logits are the same, so only stored features would be wrong."""

    def encode(self, images):
        return -super().encode(images)


@pytest.mark.parametrize(
    ("changed", "output"),
    [(Sums, "logits with labels"), (OtherScores, "scores"), (OtherFeatures, "features")],
)
def test_the_probe_sees_each_thing_that_a_classifier_uses(changed, output):
    model = Head(image_size=16)
    taken = stored(model, features=True)
    record.check(Head(image_size=16), taken, FILE, weights=model.state_dict())
    with pytest.raises(InputError, match=f"its {output} began"):
        record.check(changed(image_size=16), taken, FILE, weights=model.state_dict())


def test_weights_that_live_elsewhere_may_round_differently_but_not_change():
    model = small()
    taken = stored(model, features=True, elsewhere=True) | {"weights_sha256": "of release 0.2"}
    with torch.no_grad():
        next(model.parameters()).mul_(1 + 1e-6)
        record.check(model, taken, FILE)
        next(model.parameters()).neg_()
    with pytest.raises(record.OtherModel):
        record.check(model, taken, FILE)


def test_scalars_of_format_1_load(tmp_path):
    model = small("bitomm")
    weights, _ = runs.read_weights(save(tmp_path, model))
    weights["log_temperature"] = torch.tensor(3.0)
    runs.write_tensors(tmp_path / runs.WEIGHTS, weights, {})
    assert runs.load(tmp_path).log_temperature.tolist() == [3.0]


def test_a_model_for_one_shape_of_episode_is_probed_with_it(tmp_path):
    class FiveWays(Proto):
        def forward(self, support, labels, query):
            return super().forward(support, labels, query).view(10, 5)

    save(tmp_path, FiveWays(), episode=(5, 1, 2))
    runs.load(tmp_path, model=FiveWays())
    with pytest.raises(InputError, match="computes something else"):
        runs.load(tmp_path, model=FiveWays(temperature=3.0))


def test_a_model_that_cannot_be_copied_is_probed_in_place(tmp_path):
    def locked(temperature):
        model = Proto(temperature)
        model.lock = threading.Lock()
        return model

    runs.load(save(tmp_path, locked(1.0)), model=locked(1.0))
    with pytest.raises(InputError, match="computes something else"):
        runs.load(tmp_path, model=locked(2.0))


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), random.random, np.random.rand, random.SystemRandom().random]
)
def test_a_model_that_draws_random_numbers_loads(tmp_path, draw):
    class Noisy(Proto):
        def forward(self, support, labels, query):
            return super().forward(support, labels, query) * 1e3 ** draw()

    model = Noisy()
    loaded = runs.load(save(tmp_path, model), model=Noisy())
    assert torch.equal(loaded.embed.weight, model.embed.weight)


def test_lazy_layers_and_extra_state_load(tmp_path):
    class Extra(Proto):
        def get_extra_state(self):
            return {"temperature": self.temperature}

        def set_extra_state(self, state):
            self.temperature = state["temperature"]

    model, fresh = Extra(temperature=3.0), Extra()
    fresh.embed = nn.LazyLinear(6)
    runs.load(save(tmp_path, model), model=fresh)
    assert fresh.temperature == 3.0
    assert torch.equal(fresh.embed.weight, model.embed.weight)


WRAPPERS = {"module.": data_parallel, "_orig_mod.": lambda m: torch.compile(m, backend="eager")}


@pytest.mark.parametrize("prefix", WRAPPERS)
def test_a_wrapped_model_takes_a_run_and_keeps_it(tmp_path, prefix):
    model, wrap = Proto(), WRAPPERS[prefix]
    wrapped = runs.load(save(tmp_path, model), model=wrap(Proto()))
    assert torch.equal(runs.unwrap(wrapped).embed.weight, model.embed.weight)
    assert runs.origin(wrapped).seen == {"train": ["a", "b"], "val": ["c"]}

    # Format 1 stored the wrapper's class and names.
    config = runs.read_config(tmp_path) | {"format": 1}
    config["model"]["class"] = type(wrapped).__name__
    runs.write_json(tmp_path / runs.CONFIG, config)
    runs.write_tensors(tmp_path / runs.WEIGHTS, wrapped.state_dict(), {})
    for target in (Proto(), wrap(Proto())):
        loaded = runs.unwrap(runs.load(tmp_path, model=target))
        assert torch.equal(loaded.embed.weight, model.embed.weight)


def test_a_wrappers_own_hook_is_not_unwrapped():
    wrapped = data_parallel(Proto())
    wrapped.register_forward_hook(lambda layer, inputs, logits: -logits)
    assert runs.unwrap(wrapped) is wrapped


def test_a_model_has_seen_what_any_part_of_it_has(tmp_path):
    first, second = runs.load(save(tmp_path, small())), runs.load("toan-cub")
    on_its_encoder = create_model("relationnet", backbone=first.encoder, image_size=24)
    assert runs.origin(on_its_encoder).seen["train"] == ["a", "b"]
    both = runs.origin(copy.deepcopy(nn.ModuleList([first, second])))
    assert (both.run, len(both.seen["train"])) == (str(tmp_path), 132)


@pytest.mark.parametrize(
    ("declared", "message"),
    [({"bilinear_dim": 10**9}, "doesn't fit"), ({"image_size": 10**6}, "the limit is 4096")],
)
def test_a_declared_size_is_checked_before_it_is_allocated(tmp_path, declared, message):
    config = runs.read_config(save(tmp_path, small("toan", bilinear_dim=16)))
    config["model"] |= declared
    runs.write_json(tmp_path / runs.CONFIG, config)
    with pytest.raises(InputError, match=message):
        runs.load(tmp_path)


@pytest.mark.parametrize(
    "probe",
    [
        7,
        {},
        {"episode": [3, 10**9, 1], "logits": [[0] * 3] * 3},
        {"episode": [3, 2, 1], "logits": []},
    ],
)
def test_a_damaged_record_is_named(probe):
    with pytest.raises(InputError, match="file is damaged"):
        record.check(small(), {"model": small().config, "probe": probe}, FILE)


def test_threads_that_probe_at_once_leave_the_process_as_it_was():
    """The first to start ends first, so the second would put back what the first had set."""
    first_in, second_in, first_done = (threading.Event() for _ in range(3))

    class First(Proto):
        def forward(self, *episode):
            first_in.set()
            second_in.wait(timeout=0.3)
            return super().forward(*episode)

    class Second(Proto):
        def forward(self, *episode):
            second_in.set()
            first_done.wait(timeout=0.3)
            return super().forward(*episode)

    first, second = as_few_shot(First()), as_few_shot(Second())
    thread = threading.Thread(target=lambda: (record.take(first), first_done.set()))
    generator = random.getstate()
    thread.start()
    first_in.wait()
    record.take(second)
    thread.join()
    assert torch.backends.mkldnn.enabled
    assert random.getstate() == generator
