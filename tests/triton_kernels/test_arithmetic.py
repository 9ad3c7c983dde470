"""The products that attention makes, counted in the interpreter, over those that SDPA needs."""

import math

import pytest
import torch
from triton.runtime import interpreter

import toan_kernels as tk
from toan_kernels.backends.triton.attention import wide

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="counts in the interpreter")

SIZE = 8, 16  # a whole number of tiles


@pytest.fixture
def count(monkeypatch):
    builder, products = interpreter.interpreter_builder, []
    create_dot = builder.create_dot

    def counted(a, b, *rest):
        products.append(math.prod(a.data.shape) * b.data.shape[-1])
        return create_dot(a, b, *rest)

    def counted_in_cublas(left, right, dtype, product=wide.product):
        products.append(left.numel() * right.shape[-1])
        return product(left, right, dtype)

    def count(function):
        products.clear()
        return function(), sum(products)

    monkeypatch.setattr(builder, "create_dot", counted)
    monkeypatch.setattr(wide, "product", counted_in_cublas)
    return count


def episode(channels, shots):
    query, key = (torch.randn(1, *k, channels, *SIZE).half() for k in ([], [shots]))
    query /= 4  # so that no key has most of a row's weight
    return query, key, math.prod(SIZE) ** 2 * shots * channels  # and the products of one matmul


# Flash attention takes two matmuls forward, and five backward.
@pytest.mark.parametrize(
    ("op", "channels", "shots", "backward"),
    [
        ("tomm", 64, 1, 7),
        ("tomm", 64, 2, 7),
        ("tomm", 192, 2, 4),
        ("tomm_distance", 64, 1, 9),
        ("tomm_distance", 192, 1, 6),
    ],
)
def test_matmuls_of_attention(count, op, channels, shots, backward):
    query, key, matmul = episode(channels, shots)
    out, forward = count(lambda: getattr(tk, op)(query.requires_grad_(), key, backend="triton"))
    assert (forward / matmul, count(out.sum().backward)[1] / matmul) == (2, backward)


def test_rows_that_attend_to_one_key_take_two_more_matmuls_backward(count):
    query, key, matmul = episode(64, shots=1)
    out = tk.tomm((40 * query).requires_grad_(), key, backend="triton")
    assert count(out.sum().backward)[1] / matmul == 9


@pytest.mark.parametrize("channels", [64, 128])
def test_tomm_gpbp_makes_the_logits_once(count, channels):
    query, key, matmul = episode(channels, shots=1)
    u = torch.randn(16, channels).half() / channels
    options = dict(u=u, v=u, backend="triton")
    _, both = count(lambda: tk.tomm_gpbp(query, key, query_features=query, **options))
    _, relation = count(lambda: tk.gpbp(query[:, None], query, **options))
    assert (both - relation) / matmul == 2
