"""What users do with any module works, or is refused with its cause."""

import pytest
import torch
from torch import nn

from toan import InputError
from toan.models import MODELS
from toan.models.transformer import CPU_TOKENS, PreNormLayer

from .episodes import episode, error, small, uneven
from .test_parts import Adapted

IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda x: 255 * x, "divide them by 255"),
        (lambda x: 2 * x - 1, "don't normalise them"),
        (lambda x: (x - IMAGENET[0]) / IMAGENET[1], "don't normalise them"),
    ],
)
@pytest.mark.parametrize("name", ["toan", "pabn"])
def test_images_outside_0_to_1_are_refused_before_any_statistic_moves(name, change, advice):
    model = small(name, image_size=22)
    support, labels, query, query_labels = uneven(model)
    support[..., :2], query[..., :2] = 0, 0  # as photos have, some black
    for call in (
        lambda: model(change(support), labels, query),
        lambda: model(support[None], None, change(query)),
        lambda: model.loss(support, labels, change(query), query_labels),
        lambda: model.encode(change(query).contiguous(memory_format=torch.channels_last)),
    ):
        with pytest.raises(InputError, match=rf"takes images in \[0, 1\].*{advice}"):
            call()
    assert model.encoder.backbone[0].norm.num_batches_tracked == 0


def test_the_overshoot_of_bicubic_resizing_is_taken():
    squares = torch.rand(2, 3, 7, 7, generator=torch.Generator().manual_seed(0)).round()
    images = nn.functional.interpolate(squares, 22, mode="bicubic")
    assert images.min() < -0.2
    assert small(image_size=22).encode(images).isfinite().all()


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused_and_names_export():
    model = small(image_size=22).eval()
    with pytest.raises(InputError, match=r"use torch\.export"):
        torch.jit.trace(model, uneven(model)[:3])


@pytest.mark.parametrize("name", MODELS)
def test_no_parameter_is_a_scalar_which_fsdp_refuses(name):
    assert [key for key, p in small(name).named_parameters() if p.ndim == 0] == []


@pytest.mark.parametrize("name", ["bitomm", "bifrn", "bifrn-format1"])
@pytest.mark.parametrize("layer", ["linear1", "linear2", "norm1", "self_attn.out_proj"])
@torch.no_grad()
def test_an_adapter_in_the_self_attention_acts_in_eval_mode(name, layer):
    model = small(name, image_size=32).eval()
    support, query, _ = episode(model, 2, 1, 2)
    before = model(support, None, query)
    original = model.refine.get_submodule(layer)
    model.refine.set_submodule(layer, Adapted(original))
    adapted = model(support, None, query)

    model.refine.set_submodule(layer, original)
    for parameter in original.parameters():
        parameter *= 0.5  # what the adapter does to the output
    assert error(adapted, model(support, None, query)) < 1e-5 < error(before, adapted)


def test_the_encoder_layer_equals_pytorchs_with_its_weights():
    theirs = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = PreNormLayer(8, heads=2, hidden=16)
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.randn(3, 5, 8)
    assert error(ours(tokens), theirs(tokens)) < 1e-5


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_float32_model_stays_float32_under_a_float64_default(name):
    model = small(name, image_size=22).eval()
    support, labels, query, _ = uneven(model)
    expected = model(support, labels, query)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(logits := model(support, labels, query), expected)
        assert logits.dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "options",
    [{"name": name} for name in MODELS]
    + [{"backbone": "resnet64"}, {"name": "protonet", "backbone": "resnet12"}],
    ids=str,
)
def test_on_mps_batch_norm_gets_contiguous_maps(options, monkeypatch):
    """Before PyTorch 2.14, its backward pass there is wrong for any other layout."""
    model = small(**options, image_size=22, backend="torch")
    support, query, query_labels = episode(model, 2, 1, 2)
    batch_norm, contiguous = nn.functional.batch_norm, []

    def watched(maps, *args, **keywords):
        contiguous.append(maps.is_contiguous())
        return batch_norm(maps, *args, **keywords)

    monkeypatch.setattr(nn.functional, "batch_norm", watched)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    model.loss(support, None, query, query_labels)
    assert len(contiguous) >= 4
    assert all(contiguous)


@pytest.mark.parametrize("name", ["bitomm", "bifrn"])
def test_autocast_gives_layer_norms_float32(name):
    """On the CPU, their backward pass sums a half-precision input's gradients in that type."""
    model, types = small(name, image_size=32), set()
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.register_forward_pre_hook(lambda _, inputs: types.add(inputs[0].dtype))
    support, query, query_labels = episode(model, 2, 1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        model.loss(support, None, query, query_labels)
    assert types == {torch.float32}


def test_self_attention_in_parts_gives_the_whole_batchs_result():
    layer, tokens = PreNormLayer(8, 2, 16), torch.randn(CPU_TOKENS // 100 + 3, 100, 8)
    torch.testing.assert_close(layer.eval()(tokens), layer.train()(tokens))
    seen = []
    layer.linear1.register_forward_hook(lambda _, inputs, out: seen.append(len(out)))
    layer.eval()(tokens)
    assert seen == [len(tokens)]
