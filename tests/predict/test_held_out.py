"""Testing and calibrating on labelled photos that are no examples."""

import shutil

import pytest
import torch

from benchmarks.accuracy.photos import draws
from tests.predict.test_confidence import features
from tests.predict.test_stored import contents, rewrite
from tests.training.helpers import write_classes
from toan import Classifier, InputError
from toan.prediction import scorer
from toan.prediction.encoded import Encoded
from toan.prediction.scorer import Method, Scorer


@pytest.fixture
def labelled(tmp_path):
    return write_classes(tmp_path / "labelled", "abc", images=4, seed=7)


def test_photos_unlike_the_examples_set_the_probabilities_and_are_not_taken_for_strangers():
    pool, labels = features(0.8, classes=20, images=45), torch.arange(20)
    before, after = [], []
    for _ in range(5):
        noisy = pool[:, 5:] + 3 * torch.randn(20, 40, 64)  # the examples are far cleaner
        support = Encoded(pool[:, :5].flatten(0, 1)), labels.repeat_interleave(5)
        plain, fitted = Scorer(Method(), *support), Scorer(Method(), *support)
        fitted.confidence = fitted.confidence_from(Encoded(noisy[:, :5].flatten(0, 1)), support[1])
        queries = Encoded(noisy[:, 5:].flatten(0, 1)), labels.repeat_interleave(35)
        before.append((plain, *queries))
        after.append((fitted, *queries))
    before, after = draws.trust(before), draws.trust(after)
    assert before["ece"] > 5 and before["members_unlabelled"] > 50
    assert after["ece"] < 5 and 0 < after["members_unlabelled"] < 10


def test_a_check_counts_what_predict_gives(toan, trained, support, labelled):
    classifier = Classifier(trained, support)
    got = [(p.path, p.path.parent.name, p.label) for p in classifier.predict(labelled)]
    mistakes = tuple(row for row in got if row[1] != row[2])
    assert 0 < len(mistakes) < 12
    check = classifier.check(labelled)
    assert (check.mistakes, check.left_out) == (mistakes, False)
    assert check.accuracy == pytest.approx(1 - len(mistakes) / 12)
    backwards = [row[0] for row in got[::-1]], [row[1] for row in got[::-1]]
    assert classifier.check(*backwards) == check

    shutil.rmtree(labelled / "b")
    right = sum(own == label for _, own, label in got if own != "b")
    out = toan("predict", trained, support, labelled, "--check").ok().out
    assert out.startswith(f"{right} of 8 labelled photos") and "no photos" in out


def test_a_folder_names_a_class_that_is_a_number(trained, support, labelled):
    for number, name in enumerate("abc"):
        (labelled / name).rename(labelled / str(number))
    check = Classifier(trained, support, [0, 1, 1, 2, 2, 2]).check(labelled)
    assert [(label, tested) for label, _, tested in check.classes] == [(0, 4), (1, 4), (2, 4)]


def test_examples_are_never_counted_as_new_photos(trained, support, labelled):
    classifier = Classifier(trained, support)
    clean = classifier.check(labelled)
    for method in (classifier.check, classifier.calibrate):
        with pytest.raises(InputError, match="every labelled photo is one of the examples"):
            method(support)
    shutil.copy(next((support / "c").iterdir()), labelled / "c" / "example.png")
    with pytest.warns(UserWarning, match="left out 1 of the labelled photos"):
        assert classifier.check(labelled) == clean


def test_near_copies_of_the_examples_are_counted(backbones):
    torch.manual_seed(0)
    images = torch.rand(8, 3, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    classifier = Classifier("dinov2", images[:4], "abcd", image_size=16)
    photos = torch.cat([0.98 * images[:4], images[4:]])
    assert classifier.check(photos, "abcdabcd").near_copies == 4
    with pytest.warns(UserWarning, match="4 of the 8 labelled photos are near copies"):
        classifier.calibrate(photos, "abcdabcd")


def test_labelled_photos_that_cannot_serve(trained, support, labelled):
    classifier = Classifier(trained, support)
    with pytest.raises(InputError, match=r"at least 8 .* got 4"):
        classifier.calibrate({"a": labelled / "a"})
    (labelled / "c").rename(labelled / "see")
    for method in (classifier.check, classifier.calibrate):
        with pytest.raises(InputError, match="has no class 'see'"):
            method(labelled)


@pytest.mark.filterwarnings("ignore:.*near copies")
def test_a_calibration_is_saved_and_changes_no_label(
    toan, trained, queries, labelled, tmp_path, monkeypatch
):
    classifier, file = Classifier(trained, queries[::4], "abc"), tmp_path / "mine.toan"
    classifier.save(file)
    before = classifier.predict(queries)
    assert not classifier.has_probabilities
    classifier.calibrate(labelled)
    after = classifier.predict(queries)
    assert [p.top for p in after] == [p.top for p in before]

    toan("predict", file, "--calibrate", labelled, "--save", file).ok()
    assert b"a/3.png" not in file.read_bytes()  # nor any other name of those photos
    with monkeypatch.context() as patch:
        patch.setattr(scorer.confidence, "calibrate", None)  # loading fits nothing again
        rows = toan("predict", file, *queries, "--json").json()
    for field in ("probability", "known"):
        wanted = pytest.approx([getattr(p, field) for p in after], abs=1e-5)
        assert [row[field] for row in rows] == wanted

    toan("predict", file, "--remove", "a", "--save", file).ok()
    assert contents(file)[0]["calibration.labels"].tolist() == [0] * 4 + [1] * 4
    correction = ["--add", next((labelled / "b").iterdir()), "--as", "b"]
    assert "calibration is dropped" in toan("predict", file, *correction, "--check").ok().err

    calibration = contents(file)[1]["calibration"]
    for damage in ({"digests": []}, {"fit": calibration["fit"] | {"slope": -1}}):
        rewrite(file, calibration=calibration | damage)
        with pytest.raises(InputError, match="damaged"):
            Classifier.load(file)
