"""The five pictures, from Python and from `toan plot`, and the end of `toan demo`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

import toan as library
from tests.predict.test_classifier import floats
from tests.training.helpers import SIZE, write_classes
from toan import Classifier, InputError
from toan.pictures import sheet, tsne
from toan.prediction.encoded import Encoded

NAMES = ["$x$", r"$\oops{$", "[red]", "_hidden", "007"]


def attention_of(run, support, query):
    """Eq. 6's softmax, [query position, support position]."""
    model = library.load(run)
    with torch.no_grad():
        q, k = model.align.embed(model.encode(floats([query])), model.encode(floats([support])))
    return (q[0].flatten(1).T @ k[0].flatten(1) / 8).softmax(-1)


def literal_texts(figure):
    figure.draw_without_rendering()
    return {text.get_text().strip() for text in figure.findobj(Text) if not text.get_parse_math()}


def test_alignment_moves_a_supports_colours_by_the_attention(trained, queries):
    figure = library.plot_alignment(trained, queries[:2], queries[5:8])
    cell = np.reshape(figure.axes, (3, 4))[2, 3]
    colours = F.adaptive_avg_pool2d(floats(queries[1:2])[0], 4).flatten(1).T
    wanted = attention_of(trained, queries[1], queries[7]) @ colours
    np.testing.assert_allclose(cell.images[0].get_array().reshape(16, 3), wanted, atol=1e-5)


def test_attention_is_that_of_the_position_under_the_point(trained, queries):
    figure = library.plot_attention(trained, queries[:2], queries[5], [(0.9, 0.3), (0, 1)])
    attention = attention_of(trained, queries[1], queries[5])
    for row, position in zip(np.reshape(figure.axes, (2, 3)), (1 * 4 + 3, 3 * 4), strict=True):
        wanted = attention[position] / attention[position].max()
        np.testing.assert_allclose(row[2].images[1].get_array().ravel(), wanted, atol=1e-5)


def test_the_sheet_shows_the_predictions_and_names_stay_text(trained, queries):
    classifier = Classifier(trained, [*queries[:5], *queries[7:]], NAMES * 2)
    figure = library.plot_predictions(classifier, queries[5:7], top=5)
    assert literal_texts(figure) >= {text.get_text() for text in figure.axes[0].texts}
    predictions = sorted(classifier.predict(queries[5:7], 5), key=lambda p: p.probability)
    for axes, p in zip(figure.axes, predictions, strict=True):
        ranks = zip(p.top, p.probabilities, strict=True)
        wanted = [f"{label}\n{chance:.0%}" for (label, _), chance in ranks]
        name = f"{p.path.parent.name}/{p.path.name}"
        assert [text.get_text() for text in axes.texts] == [name, wanted[0], *wanted]


def test_the_doubtful_come_first_beside_their_nearest_examples(backbones, colours, monkeypatch):
    shades = [torch.tensor([red, 0.55, 0.55]).view(3, 1, 1).expand(3, 8, 8) for red in (0.8, 1.0)]
    examples = {"red": shades, "blue": colours / "examples" / "blue"}
    classifier = Classifier("dinov2", examples, image_size=16)
    images = [*shades, colours / "queries" / "other"]
    first, *rest = library.plot_predictions(classifier, images, unknown=True).axes
    assert [text.get_text().split()[0] for text in first.texts[:2]] == ["other/0.png", "(unknown)"]
    for axes in rest:
        photo, nearest, _ = (image.get_array().mean((0, 1)) for image in axes.images)
        np.testing.assert_allclose(nearest, photo, atol=0.02)

    monkeypatch.setattr(sheet, "MAX_IMAGES", 1)
    with pytest.warns(UserWarning, match="1 most doubtful of 3"):
        (only,) = library.plot_predictions(classifier, images).axes
    assert only.texts[0].get_text() == "other/0.png"


def test_without_probabilities_the_closest_calls_come_first(trained, queries):
    classifier = Classifier(trained, queries[:3], "abc")
    answers = sorted(classifier.predict(queries[3:], 2), key=lambda p: p.top[0][1] - p.top[1][1])
    figure = library.plot_predictions(classifier, queries[3:])
    captions = [[text.get_text() for text in axes.texts[:2]] for axes in figure.axes]
    assert captions == [[f"{p.path.parent.name}/{p.path.name}", p.label] for p in answers]


def test_a_loaded_classifiers_sheet_finds_the_originals(trained, support, queries, tmp_path):
    def examples_shown(**options):
        (axes,) = library.plot_predictions(loaded, queries[0], top=3, **options).axes
        missing = sum("not found" in text.get_text() for text in axes.texts)
        assert len(axes.images) == 4 - missing
        return 3 - missing

    folder = shutil.copytree(support, tmp_path / "here" / "examples")
    Classifier(trained, folder).save(tmp_path / "here" / "mine.toan")
    loaded = Classifier.load(tmp_path / "here" / "mine.toan")
    assert examples_shown() == 3
    folder = folder.rename(tmp_path / "moved")
    assert (examples_shown(), examples_shown(examples=folder)) == (0, 3)
    shutil.copy(queries[1], next((folder / "a").iterdir()))  # another photo under the same name
    assert examples_shown(examples=folder) == 2
    with pytest.raises(InputError, match="must be a folder"):
        examples_shown(examples=tmp_path / "nowhere")


def test_tsne_puts_like_images_together(trained, support):
    pytest.importorskip("sklearn")
    shades = torch.tensor([0.0, 0.01, 0.02, 0.03, 0.9, 0.91, 0.92, 0.93])
    images = shades.view(-1, 1, 1, 1).expand(-1, 3, SIZE, SIZE)
    figure = library.plot_tsne(Classifier(trained, support), images, np.repeat(NAMES[1:4:2], 4))
    assert set(NAMES[1:4:2]) <= literal_texts(figure)
    points = torch.tensor(np.concatenate([c.get_offsets() for c in figure.axes[0].collections]))
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)
    assert (nearest // 4).tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("name", "width"),
    [("relationnet+gpbp", 1024), ("relationnet", 128), ("pabn", 4096), ("dn4", 1), ("cosine", 1)],
)
def test_other_models_have_relation_features(name, width, support, queries):
    model = library.create_model(name, image_size=SIZE).eval()
    relation = tsne._relations(
        Classifier(model, support), Encoded(model.encode(floats(queries[:1])))
    )
    assert relation.shape == (1, 3 * width)


def test_curves_are_the_metrics_even_while_a_line_is_being_written(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "$run$")
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"episode": 9, "lo')
    figure = library.plot_curves(run)
    assert "$run$: toan" in literal_texts(figure)
    lines = figure.axes[0].lines[0], *figure.axes[1].lines[:2]
    for line, key in zip(lines, ("loss", "accuracy", "val_accuracy"), strict=True):
        assert line.get_xydata().tolist() == [[r["episode"], r[key]] for r in rows if key in r]
    (run / "metrics.jsonl").write_text("oops\n")
    with pytest.raises(InputError, match="damaged"):
        library.plot_curves(run)
    (run / "metrics.jsonl").unlink()
    with pytest.raises(InputError, match="no lines"):
        library.plot_curves(run)


@pytest.mark.parametrize("kind", ["alignment", "attention", "tsne", "curves", "predictions"])
def test_the_command_draws_each_and_overwrites_nothing(
    kind, toan, trained, data, support, queries, tmp_path
):
    pair = ["--support", support / "b", "--query", queries[0]]
    arguments = {
        "alignment": pair,
        "attention": [*pair, "--at", 0.2, 0.2, "--at", 1, 1],
        "tsne": [data, "--ways", 2, "--shots", 2],
        "curves": [],
        "predictions": [support, queries[0], "--top", 2],
    }
    if kind == "tsne":
        pytest.importorskip("sklearn")
    out = tmp_path / "new" / "picture.PNG"
    command = ["plot", kind, trained, *arguments[kind], "--out", out]
    assert toan(*command).ok().out == f"{out}\n"
    with Image.open(out) as picture:
        assert np.asarray(picture.convert("L")).std() > 10
    toan(*command).fails("already exists")


def test_a_sheet_goes_on_past_an_unreadable_image(toan, trained, support, queries, tmp_path):
    images = [tmp_path / "gone.png", queries[0]]
    result = toan("plot", "predictions", trained, support, *images, "--out", tmp_path / "a.svg")
    assert result.status == 1
    assert "gone.png" in result.err
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_a_failed_write_leaves_no_file(toan, trained, tmp_path, monkeypatch):
    def fill_the_disk(figure, file, format):
        file.write(b"\x89PNG")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    result = toan("plot", "curves", trained, "--out", tmp_path / "a.png")
    assert (result.status, list(tmp_path.iterdir())) == (1, [])
    assert "a.png" in result.err


def test_bad_requests_are_explained(toan, trained, data, queries, tmp_path, monkeypatch):
    out = ["--out", tmp_path / "a.png"]
    pair = ["--support", queries[0], "--query", queries[1]]
    toan("plot", "curves", trained, "--out", tmp_path / "a.txt").fails(".png", "a.txt")
    toan("plot", "attention", trained, *pair, "--at", 40, 40, *out).fails("fractions")
    toan("plot", "attention", trained, *pair, queries[2], *out).fails("query has 2 images")
    toan("plot", "alignment", trained, *pair, data, *out).fails("97 images")
    toan("plot", "tsne", trained, data, "--ways", 6, *out).fails("6 ways", "5 of these 5")
    monkeypatch.setitem(sys.modules, "sklearn.manifold", None)
    toan("plot", "tsne", trained, data, *out).fails("pip install scikit-learn")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="TOMM, which protonet doesn't have"):
        library.plot_alignment(library.create_model("protonet"), queries[0], queries[1])


def test_importing_the_command_loads_no_plotting_library():
    code = "import sys, toan.cli; print({'matplotlib', 'sklearn'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_demo_ends_with_predictions_and_pictures(toan, tmp_path):
    small = write_classes(tmp_path / "small", "abcde", images=3)
    *_, table, last = toan("demo", small, "--out", tmp_path, "--episodes", 2).ok().out.split("\n\n")
    assert table.count(str(small)) == 4
    for name in ("predictions.png", "alignment.png"):
        assert str(tmp_path / "demo-1" / name) in last
        Image.open(tmp_path / "demo-1" / name).close()
