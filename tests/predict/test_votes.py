"""Token votes and half precision, on a stand-in backbone whose tokens are patches' colours."""

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import toan
from toan import Classifier, InputError
from toan.prediction import encoding, scorer, votes
from toan.prediction.encoded import Encoded
from toan.prediction.votes import Votes

MARKS = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])


class Patches(nn.Module):
    """A token is a random function of one pixel. The pooled feature sees only the corners."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.colours = nn.Conv2d(3, 32, 1)

    def forward_features(self, images):
        return (4 * self.colours(images)).sin()

    def forward_head(self, maps):
        return maps[:, :, ::15, ::15].flatten(1)

    def forward(self, images):
        return self.forward_head(self.forward_features(images))


@pytest.fixture
def patches(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("timm"), "create_model", lambda *_, **__: Patches())


def marked(labels, seed):
    """Grey images with random corners, and a mark of their class's colour at (row, column)."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.full((len(labels), 3, 16, 16), 0.5)
    images[:, :, ::15, ::15] = torch.rand(len(labels), 3, 2, 2, generator=generator)
    places = torch.randint(5, 11, (len(labels), 2), generator=generator)
    for image, label, (row, column) in zip(images, labels, places, strict=True):
        image[:, row - 1 : row + 2, column - 1 : column + 2] = MARKS[label].view(3, 1, 1)
    return images, places


LABELS, TRUTH = [0, 1, 2, 3] * 5, [3, 2, 1, 0] * 3


def classifier_of_marks(**options):
    return Classifier("dinov2", marked(LABELS, 0)[0], LABELS, image_size=16, **options)


def test_votes_find_what_pooling_misses_and_survive_saving(patches, tmp_path):
    classifier, (queries, _) = classifier_of_marks(), marked(TRUTH, 1)
    assert [p.label for p in classifier.predict(queries)] == TRUTH
    check = classifier.check()
    assert (check.accuracy, check.votes) == (1, True)
    features = encoding.encode(classifier._model, queries).features
    assert (classifier._scorer.pooled(features).argmax(1) == torch.tensor(TRUTH)).sum() < 8

    classifier.save(tmp_path / "marks.toan")
    loaded = Classifier.load(tmp_path / "marks.toan")
    torch.testing.assert_close(loaded.scores(queries), classifier.scores(queries))
    torch.testing.assert_close(loaded.scores(queries[3]), classifier.scores(queries)[3:4])


def test_tokens_that_do_not_help_do_not_vote(patches, monkeypatch):
    images, _ = marked([0, 0, 1, 1, 2] * 4, 0)  # these marks say nothing of the labels
    noise = torch.rand(20, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    images[:, :, ::15, ::15] = 0.9 * MARKS[LABELS].view(20, 3, 1, 1) + 0.1 * noise
    classifier = Classifier("dinov2", images, LABELS, image_size=16)
    assert not classifier.check().votes
    monkeypatch.setattr(votes, "nearest", None)
    assert [p.label for p in classifier.predict(images)] == LABELS


def test_examples_may_arrive_in_parts(patches):
    images, queries = marked(LABELS, 0)[0], marked(TRUTH, 1)[0]
    parts = Classifier("dinov2", images[:1], LABELS[:1], image_size=16)
    parts.add(images[1:], LABELS[1:])
    torch.testing.assert_close(
        parts.scores(queries), classifier_of_marks(half=False).scores(queries)
    )


def answers(classifier):
    predictions = classifier.predict(marked(TRUTH, 1)[0], unknown=True)
    return [p.label for p in predictions], torch.tensor(
        [(p.probability, p.known) for p in predictions]
    )


def test_a_classifier_does_not_depend_on_the_order_of_its_examples(patches, tmp_path):
    labels = [0, 1, 2, 3] * 8  # more than there are folds
    images, file = marked(labels, 0)[0], tmp_path / "first.toan"
    at_once = Classifier("dinov2", images, labels, image_size=16, half=False)
    first = Classifier("dinov2", images[-4:].flip(0), labels[:-5:-1], image_size=16, half=False)
    assert not first.check().votes
    first.predict(images[0])
    first.save(file)
    for grown in (first, Classifier.load(file)):
        grown.add(images[14:-4].flip(0), labels[-5:13:-1])
        grown.add(images[:14], labels[:14])
        assert grown.classes == (3, 2, 1, 0) and grown.check().votes
        torch.testing.assert_close(answers(grown), answers(at_once), rtol=0, atol=1e-5)


def test_a_file_without_tokens_says_so_when_it_is_added_to(patches, tmp_path):
    images, file = marked(LABELS, 0)[0], tmp_path / "first.toan"
    Classifier("dinov2", images[:4], LABELS[:4], image_size=16).save(file)
    with safe_open(file, "pt") as saved:
        tensors, notes = load_file(file), saved.metadata()
    del tensors["tokens"]  # as release 0.2.0 did where they didn't vote
    save_file(tensors, file, notes)
    with pytest.warns(UserWarning, match=r"first\.toan .* without its examples' tokens.* again"):
        Classifier.load(file).add(images[4:], LABELS[4:])


def test_a_calibration_follows_the_examples_through_a_file(patches, tmp_path):
    images, labelled = marked(LABELS, 0)[0], marked(LABELS, 2)[0]
    last = classifier_of_marks(half=False)
    last.calibrate(labelled, LABELS)
    first = Classifier("dinov2", images[:4], LABELS[:4], image_size=16, half=False)
    first.calibrate(labelled, LABELS)
    first.save(tmp_path / "first.toan")
    grown = Classifier.load(tmp_path / "first.toan")
    grown.add(images[4:], LABELS[4:])
    torch.testing.assert_close(answers(grown), answers(last), rtol=0, atol=1e-5)
    assert (answers(last)[1] - answers(classifier_of_marks(half=False))[1]).abs().max() > 1e-3


def random_votes(ways, shots):
    torch.manual_seed(0)
    labels = torch.arange(ways).repeat_interleave(torch.tensor(shots))
    count = len(labels) + 3
    photos = Encoded(torch.randn(count, 8), votes.tokens_of(torch.randn(count, 16, 8, 8)))
    support, query = photos.rows(list(range(3, count))), photos.rows([0, 1, 2])
    return Votes(support, labels, torch.arange(len(labels))), support, labels, query


def test_a_tally_follows_its_definition():
    counter, support, labels, query = random_votes(3, [1, 4, 2])
    evidence, match = counter.tally(query, torch.randn(3, 3), without=torch.tensor([1, 5, 6]))
    weights = votes._centre_weights(6)
    for p, hidden in enumerate([1, 5, 6]):
        cosines = support.tokens.flatten(1, 2).float() @ query.tokens[p].flatten(0, 1).float().T
        seen = torch.arange(7) != hidden
        best = torch.stack([cosines[seen & (labels == c)].amax((0, 1)) for c in range(3)])
        torch.testing.assert_close(evidence[p], ((20 * best).softmax(0) @ weights).log())
        torch.testing.assert_close(match[p], best @ weights)


def test_the_search_does_not_grow_with_the_examples(monkeypatch):
    counter, _, _, query = random_votes(40, [9] * 40)
    nearest, shapes = votes.nearest, []

    def watched(query, key, **options):
        shapes.append(key.shape[:3])
        return nearest(query, key, **options)

    monkeypatch.setattr(votes, "nearest", watched)
    pooled = torch.randn(3, 40)
    logits = scorer.blend(pooled, counter.tally(query, pooled), 16).logits
    assert shapes == [(3, votes.CANDIDATES, votes.SHOTS)]
    candidates = pooled.topk(votes.CANDIDATES).indices.sort().values
    assert torch.equal(logits.topk(votes.CANDIDATES).indices.sort().values, candidates)


def test_padded_batches_have_one_size():
    padded = [(rows.tolist(), count) for rows, count in scorer.batches(5, 3, padded=True)]
    assert padded == [([0, 1, 2], 3), ([3, 4, 4], 2)]
    assert [len(rows) for rows, _ in scorer.batches(5, 3, padded=False)] == [3, 2]


def test_the_sheet_rings_the_mark_in_the_photo_and_in_the_example(patches):
    (query,), ((row, column),) = marked([2], 1)
    (axes,) = toan.plot_predictions(classifier_of_marks(), query).axes
    in_photo, in_example = (torch.tensor(ring.center) for ring in axes.patches[:2])
    assert (16 * in_photo - 0.5 - torch.tensor([column, row])).abs().max() <= 1
    left, right, bottom, top = axes.images[1].get_extent()
    x, y = (in_example - torch.tensor([left, top])) / torch.tensor([right - left, bottom - top])
    example = axes.images[1].get_array()
    red, green, blue = example[int(y * len(example)), int(x * len(example))]
    assert blue > max(red, green) + 0.3  # the thumbnail has blurred the mark


def test_tokens_of_another_shape_are_refused(patches, tmp_path):
    classifier_of_marks().save(file := tmp_path / "marks.toan")
    with safe_open(file, "pt") as saved:
        tensors, notes = load_file(file), saved.metadata()
    save_file(tensors | {"tokens": tensors["tokens"][:, 1:].contiguous()}, file, notes)
    with pytest.raises(InputError, match="tokens"):
        Classifier.load(file)


def test_half_precision_only_where_it_is_native_and_harmless(patches, monkeypatch):
    monkeypatch.setattr(encoding, "has_native_bfloat16", lambda device: True)
    queries = marked(TRUTH, 1)[0]
    half, full = classifier_of_marks(), classifier_of_marks(half=False)
    assert 0 < (half.scores(queries) - full.scores(queries)).abs().max() < 0.05

    barely_different = queries[:1] + 0.002 * F.one_hot(torch.arange(4), 16).view(4, 1, 1, 16)
    barely_different[:, :, 0, 0] += 0.004 * torch.arange(4).view(4, 1)
    assert not Classifier(
        "dinov2", barely_different.clamp(0, 1), "aabb", image_size=16
    )._reader.half

    monkeypatch.setattr(encoding, "has_native_bfloat16", lambda device: False)
    assert torch.equal(classifier_of_marks().scores(queries), full.scores(queries))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_gives_the_cpus_answers(patches, trained, support, queries, tmp_path):
    images = marked(TRUTH, 1)[0]
    on_gpu = classifier_of_marks(device="cuda")
    assert [p.label for p in on_gpu.predict(images, unknown=True)] == TRUTH
    assert on_gpu.check().accuracy == 1
    assert toan.plot_predictions(on_gpu, images[0]).axes[0].patches
    on_gpu.remove(3)
    on_gpu.add(images[:1], [3])
    on_gpu.save(tmp_path / "marks.toan")
    on_cpu = Classifier.load(tmp_path / "marks.toan")
    torch.testing.assert_close(on_gpu.scores(images), on_cpu.scores(images), rtol=0, atol=0.05)

    on_gpu, on_cpu = (Classifier(trained, support, device=name) for name in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu.scores(queries), on_cpu.scores(queries), rtol=0, atol=5e-3)
