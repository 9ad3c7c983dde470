"""Label images, given a few examples of each class."""

import argparse
import os
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from toan import runs
from toan.cli import flags
from toan.data import canonical, each_image
from toan.data.folders import visible
from toan.errors import InputError
from toan.files import locked
from toan.prediction import photos, report
from toan.prediction.classifier import ONE_CLASS, TOO_FEW_EXAMPLES, Classifier
from toan.prediction.loading import DEFAULT, ModelSource, is_pretrained, is_run
from toan.prediction.sorting import Sorter
from toan.runtime.console import remark

RUN_HELP = f"{DEFAULT}, timm:NAME for another pretrained backbone, or {flags.RUN_HELP}"
USAGE = """%(prog)s [MODEL] SUPPORT_DIR IMAGE_OR_DIR... [options]
       %(prog)s CLASSIFIER IMAGE_OR_DIR... [options]"""


class Unreadable:
    """Names each unreadable query on stderr, and remembers it for the exit status."""

    status = 0

    def __call__(self, error: InputError) -> None:
        remark(f"toan: error: {report.printable(error)}")
        self.status = 1


class Addition(NamedTuple):
    """An --add, and the --as that follows it."""

    path: Path
    label: str | None = None


class AddFlag(argparse.Action):
    def __call__(self, parser: Any, args: Any, path: Any, flag: Any = None) -> None:
        args.add, args.words_before_add = [*args.add, Addition(path)], _words(args)


class AsFlag(argparse.Action):
    def __call__(self, parser: Any, args: Any, label: Any, flag: Any = None) -> None:
        if not args.add or args.add[-1].label is not None:
            parser.error("each --as LABEL must follow an --add PHOTO of its own")
        if _words(args) != args.words_before_add:  # of --add *.jpg, only the first would be added
            parser.error("--add takes one photo or one folder; repeat it with --as for the others")
        if not label.strip():
            parser.error("--as needs a label, got an empty one")
        args.add = [*args.add[:-1], args.add[-1]._replace(label=label)]


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    positionals = [
        parser.add_argument("run", metavar="MODEL", help=f"{RUN_HELP} ({DEFAULT})"),
        parser.add_argument(
            "support",
            metavar="SUPPORT_DIR",
            help="a folder of class folders. A CLASSIFIER file from --save replaces it and MODEL",
        ),
        parser.add_argument(
            "images", metavar="IMAGE_OR_DIR", nargs="+", default=[], help="the images to label"
        ),
    ]
    # Any of them may be left out, and `inputs` works out which. With nargs="?" instead, argparse
    # would allow no option between them.
    for positional in positionals:
        positional.required = False
    parser.add_argument(
        "--top", metavar="K", type=flags.at_least(1), default=1, help="classes for each image (1)"
    )
    parser.add_argument(
        "--unknown", action="store_true", help="give no label to an image that resembles no class"
    )
    flags.add_own_model(parser)
    add_backbone_options(parser)
    flags.add_compute(parser, graphs=False)


def add_backbone_options(parser: argparse.ArgumentParser) -> None:
    text = f"in pixels, for a pretrained backbone (224 for {DEFAULT}; timm:NAME's own)"
    flags.add_number(parser, "--image-size", flags.at_least(1), text)
    parser.add_argument(
        "--no-half", action="store_true", help="keep a pretrained backbone in float32 everywhere"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a list of objects")
    form.add_argument("--csv", action="store_true", help="print a row for each image and rank")
    parser.add_argument(
        "--sort-into",
        metavar="DIR",
        type=flags.path,
        help="copy each image into DIR/LABEL, unless DIR has it; nothing is moved or overwritten",
    )
    group = parser.add_argument_group("the classifier; --check and --save need no images")
    group.add_argument(
        "--check",
        action="store_true",
        help="test on a folder of class folders, given in place of the images; without one, "
        "measure the examples against each other",
    )
    group.add_argument(
        "--calibrate",
        metavar="LABELLED_DIR",
        type=flags.path,
        help="fit the probabilities and --unknown to these class folders of other photos",
    )
    group.add_argument(
        "--save", metavar="FILE", type=flags.path, help="write it to a new file, or to its own"
    )
    group.add_argument(
        "--thumbnails",
        action=argparse.BooleanOptionalAction,
        help="with --save, put the examples' pictures in it (default: the file keeps any it has)",
    )
    group.add_argument(
        "--add",
        metavar="DIR_OR_PHOTO",
        type=flags.path,
        action=AddFlag,
        default=[],
        help="more examples, of new classes or present ones: class folders, or photos with --as",
    )
    group.add_argument(
        "--as",
        metavar="LABEL",
        action=AsFlag,
        help="the class of the --add before it; a photo that had another label moves to this one",
    )
    group.add_argument(
        "--remove",
        metavar="CLASS",
        action="append",
        default=[],
        help="forget a class, before any --add",
    )


def inputs(args: argparse.Namespace) -> tuple[str, Path | None, list[Path]]:
    """The model, the support folder and the images. A classifier's file has no support folder."""
    words = _words(args)
    if not words:
        raise InputError("give a folder of examples and the images to label; see --help")
    first, *rest = map(flags.path, words)
    if not is_pretrained(words[0]) and words[0] not in runs.PACKAGED:
        if os.path.isfile(first):
            return str(first), None, rest
        if _holds_examples(first):
            return DEFAULT, first, rest
        if not is_run(first):
            cause = "has no class folders" if os.path.isdir(first) else "doesn't exist"
            raise InputError(
                f"{first} is not a run, a saved classifier or a folder of examples: it {cause}. "
                f"A model is {RUN_HELP}"
            )
    if not rest:
        raise InputError(f"{words[0]} is a model; give a folder of class folders after it")
    return words[0], rest[0], rest[1:]


def _words(args: argparse.Namespace) -> list[str]:
    return [word for word in (args.run, args.support, *args.images) if word is not None]


def _holds_examples(folder: Path) -> bool:
    if not os.path.isdir(folder) or is_run(folder):
        return False
    inside = [Path(entry) for entry in visible(folder) if os.path.isdir(entry)]
    return bool(inside) and not any(map(is_run, inside))


def classifier(args: argparse.Namespace, name: str, support: photos.Labelled | None) -> Classifier:
    device = flags.compute(args).select_device()
    options = {
        "device": device,
        "half": not args.no_half,
        "backend": args.backend,
        "progress": True,
    }
    if support is not None:
        return Classifier(model_source(args, name), support, image_size=args.image_size, **options)
    if args.image_size is not None:
        raise InputError(f"{name} has its image size; --image-size needs a model and examples")
    return Classifier.load(name, model=flags.own_model(args), **options)


def model_source(args: argparse.Namespace, name: str) -> ModelSource:
    """The model's name, or with --model, the run's model built from that class."""
    if args.model is None:
        return name
    if is_pretrained(name):
        raise InputError(f"--model is for a run or a saved classifier, and {name} is neither")
    return runs.load(name, model=flags.own_model(args), backend=args.backend)


def run(args: argparse.Namespace) -> int:
    name, support, images = inputs(args)
    _check_flags(args, images)
    in_place = support is None and args.save and args.save.exists() and args.save.samefile(name)
    if args.save and not in_place:
        refuse_existing(args.save, "--save")

    unreadable = Unreadable()
    paths = [] if args.check else list(each_image(images, unreadable))
    if args.sort_into:  # its copies from an earlier run may lie among the images
        paths = [path for path in paths if not _is_inside(path, args.sort_into)]
    # Locked from reading to writing, so that a command beside this one loses no change.
    with locked(args.save) if in_place else nullcontext():
        labeller = classifier(args, name, support)
        _change(labeller, args.remove, args.add)
        if args.calibrate:
            labeller.calibrate(args.calibrate)
        if args.save:
            args.save.parent.mkdir(parents=True, exist_ok=True)
            with locked(args.save):
                if not in_place:
                    refuse_existing(args.save, "--save")  # another command may have been faster
                labeller.save(args.save, thumbnails=args.thumbnails)
            remark(f"Saved {len(labeller.classes)} classes to {report.printable(args.save)}")

    if args.check:
        check = labeller.check(images[0] if images else None)
        write((report.check_json if args.json else report.check_lines)(check))
    elif images:
        _label(labeller, paths, args, unreadable)
    return unreadable.status


def _check_flags(args: argparse.Namespace, images: list[Path]) -> None:
    if args.check and (args.csv or args.sort_into):
        raise InputError(
            "--check prints a report, as text or --json; leave out --csv and --sort-into"
        )
    if args.check and (len(images) > 1 or any(map(os.path.isfile, images))):
        raise InputError(
            "--check needs the images' labels: give one folder of class folders, or none"
        )
    if args.sort_into and not images:
        raise InputError("give the images that --sort-into should copy")
    if not (images or args.check or args.save):
        raise InputError("give the images to label, or --check, or --save FILE")
    if args.thumbnails is not None and not args.save:
        raise InputError("--thumbnails says what --save writes; give --save FILE too")
    for path, label in args.add:
        if label is None and os.path.isfile(path):
            raise InputError(f"--add {path} needs its class: put --as LABEL after it")
    if inside := [path for path in images if args.sort_into and _is_inside(path, args.sort_into)]:
        raise InputError(
            f"{inside[0]} is in {args.sort_into} already, and would count as sorted; "
            "give --sort-into a folder of its own"
        )


def _is_inside(path: Any, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _label(
    labeller: Classifier, paths: list[Any], args: argparse.Namespace, unreadable: Unreadable
) -> None:
    has_one_class = len(labeller.classes) == 1
    if args.sort_into and has_one_class:
        raise InputError(f"can't sort: {ONE_CLASS}")
    predictions = labeller.stream(paths, args.top, unknown=args.unknown, on_error=unreadable)
    if not labeller.has_probabilities:
        reason = ONE_CLASS if has_one_class else TOO_FEW_EXAMPLES
        remark(f"There are no probabilities, because {reason}.")
    sorter = Sorter(args.sort_into, labeller.classes) if args.sort_into else None
    if sorter:
        predictions = sorter.copying(predictions)
    if args.json:
        write(report.json_lines(predictions))
    elif args.csv:
        write(report.csv_lines(predictions))
    else:
        write(report.table_lines(predictions, paths, labeller.classes, args.unknown))
    if sorter:
        folder, total = report.printable(args.sort_into), sorter.copied + sorter.present
        rest = "; the others were there already" if sorter.present else ""
        remark(f"Copied {sorter.copied} of {total} images to {folder}{rest}")


def refuse_existing(path: Path, flag: str) -> None:
    if path.exists():
        raise InputError(f"{path} already exists; remove it or choose another {flag}")


def _change(labeller: Classifier, remove: list[str], add: list[Addition]) -> None:
    if remove:
        labeller.remove(*map(photos.class_named(labeller.classes), remove))
    for path, text in add:
        if text is None:
            labeller.add(path)
            continue
        label = photos.class_named(labeller.classes)(canonical(text))
        if label not in labeller.classes:  # or else a typing mistake would go unseen
            remark(f"{label!r} is a new class")
        images = list(each_image(path))
        labeller.add(images, [label] * len(images), relabel=True)


def write(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    # Only on a terminal must a line step around the progress bar.
    emit = tqdm.write if sys.stdout.isatty() else print
    for line in lines:
        emit(line.encode(encoding, "backslashreplace").decode(encoding))
