"""Scores and probabilities, on features whose classes are drawn from a known distribution."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.accuracy.photos import draws
from toan import Classifier, InputError
from toan.prediction import encoding
from toan.prediction.encoded import Encoded
from toan.prediction.near_copies import group_near_copies, layouts_of
from toan.prediction.prototypes import SCALE, Prototypes
from toan.prediction.scorer import Method, Scorer


def features(noise=1.6, pose=0.0, classes=30, images=13):
    """[classes, images, 64]. With `pose`, three channels vary much more within a class."""
    torch.manual_seed(0)
    spread = torch.full((64,), noise) + pose * (torch.arange(64) < 3)
    return 1 + torch.randn(classes, 1, 64) + spread * torch.randn(classes, images, 64)


def plain(support, labels, ways):
    """The cosine to each class's mean, uncorrected."""
    sums = support.new_zeros(ways, support.shape[1]).index_add(0, labels, support)
    return lambda query: SCALE * F.normalize(query) @ F.normalize(sums).T


def tasks(pool, count, fit=Prototypes, shots=(1, 5)):
    rows = pool.flatten(0, 1)
    for seed in range(count):
        support, labels, query, truth = draws.draw(pool.shape[:2], seed, 20, shots, shuffled=13)
        yield Scorer(Method(fit), Encoded(rows[support]), labels), Encoded(rows[query]), truth


def accuracy(pool, fit, own, others):
    """Of classes with `own` shots, each among classes with `others`."""
    right = []
    for label in range(len(pool)):
        shots = torch.full((len(pool), 1), others).index_fill(0, torch.tensor(label), own)
        labels, shot = (torch.arange(5) < shots).nonzero().T
        right.append(fit(pool[labels, shot], labels, len(pool))(pool[label, 5:]).argmax(1) == label)
    return draws.percent(torch.cat(right))


def test_a_class_loses_nothing_to_others_with_more_shots():
    def mean_accuracy(fit, own, others):
        pool, results = features(), []
        for seed in range(6):
            generator = torch.Generator().manual_seed(seed)
            classes = torch.randperm(30, generator=generator)[:10, None]
            order = torch.rand(30, 13, generator=generator).argsort()[:10]
            results.append(accuracy(pool[classes, order], fit, own, others))
        return sum(results) / 6

    assert mean_accuracy(plain, 1, 5) < mean_accuracy(plain, 1, 1) - 15
    assert mean_accuracy(Prototypes, 1, 5) > mean_accuracy(plain, 1, 1)
    assert mean_accuracy(Prototypes, 5, 5) > mean_accuracy(plain, 5, 5) - 3


def test_directions_that_vary_within_a_class_count_for_less():
    pool = features(0.8, pose=6, classes=20)
    assert accuracy(pool, Prototypes, 5, 5) > 90 > 70 > accuracy(pool, plain, 5, 5)


def test_copies_of_an_example_change_no_score():
    support, query = features()[:5, 0], features()[:5, 1]
    once = Prototypes(support, torch.arange(5), 5)(query)
    with torch.autocast("cpu"):
        twice = Prototypes(support.repeat(2, 1), torch.arange(5).repeat(2), 5)(query)
    torch.testing.assert_close(twice, once, rtol=0, atol=1e-3)


@pytest.mark.parametrize("factor", [0.2, 1, 5])
def test_the_examples_correct_logits_of_any_scale(factor):
    def fit(*support):
        scorer = Prototypes(*support)
        return lambda query: factor * scorer(query)

    result = draws.trust(tasks(features(), 5, fit, shots=(5, 5)))
    assert 60 < result["accuracy"] < 97  # or any confidence would do
    assert result["ece"] < 5


def test_strangers_go_unlabelled_and_members_do_not():
    result = draws.trust(tasks(features(0.7), 4))
    assert result["auroc"] > 0.98
    assert result["strangers_unlabelled"] > 80
    assert result["members_unlabelled"] < 3


def test_an_example_is_left_out_with_its_near_copies():
    labels = torch.tensor([2] * 45 + [0] * 3 + [1] * 4 + [3] * 22)
    photos = torch.arange(len(labels))
    photos[[46, 47, 49, 51, 30]] = torch.tensor([45, 45, 48, 50, 3])  # class 0 is one burst
    support = torch.eye(len(labels))[photos] + 0.001 * torch.eye(len(labels))

    def fit(support, labels, ways):  # counts a class's near copies of the query
        assert labels.unique().tolist() == list(range(ways))
        return lambda query: (query @ support.T > 0.5).float() @ F.one_hot(labels).float()

    scorer = Scorer(Method(fit), Encoded(support), labels)
    assert torch.equal(scorer.groups, photos)
    folds = list(scorer.left_out(labels.argsort(stable=True), None, "checking"))
    tested, logits = torch.cat([f.numbers for f in folds]), torch.cat([f.pooled for f in folds])
    assert sorted(tested.tolist()) == list(range(len(labels)))
    assert not logits.nan_to_num().any()
    rows, hidden = logits.isnan().nonzero().T
    assert (tested[rows].tolist(), hidden.tolist()) == ([45, 46, 47], [0, 0, 0])


def test_bursts_raise_neither_the_check_nor_the_probabilities():
    pool, labels = features(2.0, classes=20), torch.arange(20).repeat_interleave(3)
    once, query = pool[:, :3].flatten(0, 1), Encoded(pool[:, 5:].flatten(0, 1))
    bursts = once.repeat(3, 1) + 0.2 * torch.randn(180, 64)
    scorer = Scorer(Method(), Encoded(bursts), labels.repeat(3))
    scores, answers = scorer(query), scorer.labels_when_left_out()
    truly = (scores.logits.argmax(1) == torch.arange(160) // 8).float().mean()
    assert truly < 0.75
    assert sum(labels[i % 60] == got for i, got in answers.items()) / 180 < truly + 0.05
    assert scorer.confidence.chances(scores, False).probabilities.amax(1).mean() < truly + 0.05


def test_the_frames_of_a_video_are_one_group_and_close_classes_are_not():
    angles = torch.tensor([0.0, 0.3, 0.6, 0.9, 1.5, 3.0])  # 0.3 apart is a distance of 0.045
    frames = torch.stack([angles.cos(), angles.sin()], 1)
    assert group_near_copies(Encoded(frames), torch.tensor([0, 0, 0, 0, 0, 1])).tolist() == [
        0
    ] * 4 + [4, 5]
    angles = torch.tensor([0.0, 0.02, 0.01, 0.03])
    alike = torch.stack([angles.cos(), angles.sin()], 1)
    assert group_near_copies(Encoded(alike), torch.tensor([0, 0, 1, 1])).tolist() == [0, 1, 2, 3]


def test_photos_that_a_model_finds_alike_are_near_copies_only_if_they_are_framed_alike():
    torch.manual_seed(0)
    photos = F.interpolate(torch.rand(4, 3, 6, 6), 64, mode="bilinear")
    shaken = encoding.warped(photos[:1], zoom=0.96, shift=0.03, degrees=2, light=0.1, mirror=False)
    labels = torch.tensor([0, 0, 0, 1, 0])
    examples = Encoded(F.one_hot(labels).float(), layouts=layouts_of(torch.cat([photos, shaken])))
    assert group_near_copies(examples, labels).tolist() == [0, 1, 2, 3, 0]


def test_the_few_examples_that_can_be_tested_are_found_among_many_that_cannot():
    pool = features(classes=200)
    support = torch.cat([pool[:, 0], pool[1:5, 1]])
    labels = torch.cat([torch.arange(200), torch.arange(1, 5)])
    scorer = Scorer(Method(most_calibrated=10), Encoded(support), labels)
    assert set(scorer._sample(10).tolist()) >= {1, 2, 3, 4, 200, 201, 202, 203}


def test_one_example_a_class_gives_no_probability(trained, queries):
    classifier = Classifier(trained, queries[:3], "abc")
    (answer,) = classifier.predict(queries[5], top=2)
    assert (answer.probability, answer.probabilities, answer.known) == (None, (None, None), None)
    assert answer.label in "abc"
    with pytest.raises(InputError, match="second photo"):
        classifier.predict(queries[5], unknown=True)
    classifier.add(queries[3:5], "ab")
    assert 0 < classifier.predict(queries[5])[0].probability < 1


def test_with_one_shot_the_default_model_is_less_sure_where_altered_copies_differ(
    backbones, tmp_path
):
    torch.manual_seed(0)
    patterns = F.interpolate(torch.rand(6, 3, 4, 4), 224)
    tints = torch.rand(6, 3, 1, 1).expand(6, 3, 224, 224)  # which no crop or mirror changes
    patterned, tinted = (Classifier("dinov2", x, "abcdef") for x in (patterns, tints))
    assert patterned.has_probabilities and tinted.has_probabilities
    assert patterned._scorer.confidence.sharpness < tinted._scorer.confidence.sharpness / 3

    patterned.save(tmp_path / "one.toan")  # without the pixels that it was measured on
    loaded = Classifier.load(tmp_path / "one.toan")
    before, after = (c.predict(patterns[:2].mean(0))[0].probability for c in (patterned, loaded))
    assert after == pytest.approx(before)
    # The constant holds for that model at that size alone.
    assert not Classifier("dinov2", patterns, "abcdef", image_size=32).has_probabilities


def test_a_saved_spread_gives_way_to_the_examples_that_are_added(backbones, tmp_path):
    torch.manual_seed(0)
    tints, patterns = torch.rand(2, 3, 1, 1).expand(2, 3, 224, 224), torch.rand(6, 3, 4, 4)
    images = [*tints, *F.interpolate(patterns, 224)]
    Classifier("dinov2", images[:2], "ab").save(tmp_path / "two.toan")
    grown, at_once = (
        Classifier.load(tmp_path / "two.toan"),
        Classifier("dinov2", images, "abcdefgh"),
    )
    grown.add(images[2:], "cdefgh")
    assert grown.has_probabilities and at_once.has_probabilities
    assert grown._scorer.spread == pytest.approx(at_once._scorer.spread, rel=0.25)


def test_probabilities_add_up_with_that_of_a_stranger(backbones, colours):
    classifier = Classifier("dinov2", colours / "examples", image_size=16)
    closed, allowing = (
        classifier.predict(colours / "queries", 3, unknown=u) for u in (False, True)
    )
    for before, after in zip(closed, allowing, strict=True):
        assert sum(before.probabilities) == pytest.approx(1)
        assert sum(after.probabilities) == pytest.approx(after.known)
        assert (after.top, after.known) == (before.top, before.known)
        assert after.probability == max(after.probabilities)
    assert [p.label for p in allowing] == ["blue", None, "red"]


def test_requests_for_unknown_that_cannot_be_met(backbones):
    torch.manual_seed(0)
    images = torch.rand(4, 3, 16, 16)
    with pytest.raises(InputError, match="rename the class None"):
        Classifier("dinov2", images[:2], [None, 1], image_size=16).predict(images, unknown=True)
    alone = Classifier("dinov2", images, "aaaa", image_size=16)
    assert [(p.probability, p.known) for p in alone.predict(images[0])] == [(None, None)]
    assert not alone.has_probabilities
    with pytest.raises(InputError, match="two classes"):
        alone.predict(images, unknown=True)
    with pytest.raises(InputError, match="only one class"):
        alone.check()
