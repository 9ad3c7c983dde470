import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from toan.data import EpisodeSampler, ImageSet, as_float, episodes
from toan.errors import InputError

COUNTS = (5, 9, 6, 12, 5, 7, 8)
CLASS_OF_ROW = torch.repeat_interleave(torch.tensor(COUNTS))
WAYS, SHOTS, QUERIES = 3, 2, 3
MANY = torch.arange(30_000)


def image_set(counts=COUNTS):
    pixels = np.random.default_rng(0).integers(0, 256, (sum(counts), 4, 4, 3), dtype=np.uint8)
    return ImageSet(pixels, tuple(f"bird {i}" for i in range(len(counts))), counts, "")


def sampler(seed=0, device="cpu"):
    return EpisodeSampler(image_set(), WAYS, SHOTS, QUERIES, seed, device)


def assert_uniform(outcomes, possible):
    """`outcomes` [draws, n] takes each of its `possible` values as often as chance would."""
    codes = (outcomes * 64 ** torch.arange(outcomes.shape[1])).sum(1)  # every value is below 64
    counts = codes.unique(return_counts=True)[1]
    assert len(counts) <= possible
    counts = np.pad(counts, (0, possible - len(counts)))
    assert 1e-4 < stats.chisquare(counts).pvalue < 1 - 1e-4


def test_an_episode_has_different_classes_and_different_images():
    rows = sampler().indices(MANY)
    classes = CLASS_OF_ROW[rows]
    assert (rows.shape, rows.dtype) == ((len(MANY), WAYS, SHOTS + QUERIES), torch.int64)
    assert (classes == classes[..., :1]).all()
    assert (classes[..., 0].sort().values.diff() > 0).all()
    assert (rows.sort().values.diff() > 0).all()


@pytest.mark.parametrize("seed", [0, 1, -1, 2**70])
def test_every_ordered_choice_is_equally_likely(seed):
    rows = sampler(seed).indices(MANY)
    classes = CLASS_OF_ROW[rows[..., 0]]
    assert_uniform(classes, 7 * 6 * 5)
    assert_uniform(rows[classes == 0], 5 * 4 * 3 * 2)  # a class that is used whole
    assert_uniform(rows[classes == 3][:, [0, 1, -1]], 12 * 11 * 10)


def test_ways_episodes_and_seeds_are_independent():
    rows = sampler().indices(MANY)[..., 0]
    classes = CLASS_OF_ROW[rows]
    assert_uniform(rows[(classes[:, 0] == 0) & (classes[:, 1] == 4)][:, :2], 5 * 5)
    assert_uniform(classes[:, 0].reshape(-1, 2), 7 * 7)
    next_seed = CLASS_OF_ROW[sampler(seed=1).indices(MANY)[:, 0, 0]]
    assert_uniform(torch.stack([classes[:, 0], next_seed], dim=1), 7 * 7)


def test_neighbouring_seeds_share_no_episode():
    def drawn(seed):
        return EpisodeSampler(image_set((6,) * 20), 5, 1, 2, seed).indices(MANY)

    rows = torch.cat([drawn(0), drawn(1)]).flatten(1).to(torch.uint8).numpy()
    assert len({row.tobytes() for row in rows}) == len(rows)


def test_an_episode_depends_only_on_the_seed_and_its_number():
    state = torch.get_rng_state()
    batch = sampler().indices(torch.tensor([[0, 299_999], [7, 0]]))
    for number, expected in [(299_999, batch[0, 1]), (7, batch[1, 0]), (0, batch[1, 1])]:
        assert_close(sampler().indices(number), expected)
        assert_close(sampler().indices(torch.tensor(number)), expected)
    assert_close(torch.get_rng_state(), state)


def test_the_episodes_of_a_seed_never_change():
    # Resumed runs and recorded accuracies depend on this sequence.
    assert sampler().indices(1)[:, :2].tolist() == [[2, 3], [17, 16], [34, 33]]


@pytest.mark.parametrize("resident", [False, True])
def test_the_images_and_labels_of_an_episode(monkeypatch, resident):
    if resident:
        monkeypatch.setattr(episodes, "_upload", lambda source, device: torch.from_numpy(source))
    support, query, labels = sampler().episode(5)
    images = as_float(image_set().images)[sampler().indices(5)]
    rows = sampler().draw(5)[1]
    for label in range(WAYS):
        assert set(rows[labels == label].tolist()) == set(
            sampler().indices(5)[label, SHOTS:].tolist()
        )
    assert_close(support, images[:, :SHOTS], rtol=0, atol=0)
    assert_close(query, as_float(image_set().images)[rows], rtol=0, atol=0)
    assert query.is_contiguous(memory_format=torch.channels_last)
    batch = sampler().episode(torch.tensor([4, 5]))
    assert_close([part[1] for part in batch], [support, query, labels], rtol=0, atol=0)


def test_a_querys_place_says_nothing_of_its_label():
    _, rows, labels = sampler().draw(MANY)
    for place in range(WAYS * QUERIES):
        assert_uniform(labels[:, place, None], WAYS)
    classes = sampler().classes_of(sampler().indices(MANY)[..., 0])
    assert torch.equal(classes.gather(1, labels), CLASS_OF_ROW[rows])


def test_sampling_on_a_device_needs_no_values_on_the_host():
    # Meta tensors have no values: a host sync, or a shape that depends on values, raises.
    on_device = sampler(device="meta")
    assert on_device.resident
    assert not sampler().resident
    for episode in (3, torch.tensor(3, device="meta")):
        parts = on_device.episode(episode)
        assert [part.shape for part in parts] == [(3, 2, 3, 4, 4), (9, 3, 4, 4), (9,)]
        assert all(part.is_meta for part in parts)


def test_a_set_that_would_crowd_the_gpu_stays_on_the_host(monkeypatch):
    pixels = image_set().images
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (pixels.nbytes, 2**30))
    assert episodes._upload(pixels, torch.device("cuda")) is pixels


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_graph_replays_the_episodes_of_the_cpu(monkeypatch):
    monkeypatch.setattr(episodes, "UPLOAD_ROWS", 7)
    on_device, number = sampler(device="cuda"), torch.tensor(0, device="cuda")
    on_device.episode(number)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        parts = on_device.episode(number)
    for episode in (1, 2):
        number.fill_(episode)
        graph.replay()
        assert_close(parts, sampler().episode(episode), check_device=False)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((8, 1, 1), "8-way episode needs 8 classes, but .* has 7"),
        ((2, 1, 5), "needs 6 images .* but 'bird 0' has 5, 'bird 4' has 5; use fewer"),
        ((2, 0, 1), "shots must be at least 1, got 0"),
    ],
)
def test_sizes_that_do_not_fit_are_named(sizes, message):
    with pytest.raises(InputError, match=message):
        EpisodeSampler(image_set(), *sizes, seed=0)
