"""Several runs' results as one table, in Markdown, CSV or LaTeX. A row is a model's seeds."""

import csv
import io
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from toan.evaluation.accuracy import Accuracy
from toan.evaluation.result import Comparison, Result

# For each row's name and number of shots, the results of its seeds.
Results = Mapping[str, Mapping[int, Sequence[Result]]]

LATEX_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after the \\ of the line above, these two would be its arguments
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Cell:
    mean: Result  # each episode's accuracy is the mean of the seeds'
    seeds: int
    seed_deviation: float | None  # the standard deviation of the seeds' accuracies
    comparison: Comparison | None  # with the baseline's row


@dataclass(frozen=True)
class Table:
    rows: dict[str, dict[int, Cell]]
    baseline: str | None

    @classmethod
    def of(cls, results: Results, baseline: str | None = None) -> "Table":
        """Refuses results that are not all of the same episodes, column by column."""
        first = next(iter(results.values()))
        rows: dict[str, dict[int, Cell]] = {name: {} for name in results}
        for name, columns in results.items():
            for shots, seeds in columns.items():
                for result in seeds:
                    first[shots][0].check_same_episodes(result)
                mean, comparison, deviation = _mean(seeds), None, None
                if baseline not in (None, name):
                    comparison = mean.versus(_mean(results[baseline][shots]))
                if len(seeds) > 1:
                    deviation = statistics.stdev(result.accuracy for result in seeds)
                rows[name][shots] = Cell(mean, len(seeds), deviation, comparison)
        return cls(rows, baseline)

    def markdown(self) -> str:
        header, *body = ([_markdown(text) for text in line] for line in self._lines())
        rule = ["---", *("---:" for _ in header[1:])]
        lines = [f"| {' | '.join(line)} |" for line in (header, rule, *body)]
        return "\n".join([*lines, "", _markdown(self._caption())])

    def latex(self) -> str:
        lines = self._lines()
        header, *body = (" & ".join(map(_latex, line)) + r" \\" for line in lines)
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_latex(self._caption())}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}",
                *(r"\hline", header, r"\hline", *body, r"\hline"),
                r"\end{tabular}",
                r"\end{table}",
            ]
        )

    def csv(self) -> str:
        """A line for each model and number of shots, with each number in a field of its own."""
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        settings = ["ways", "shots", "queries", "episodes", "image_size", "resize"]
        figures = ["accuracy", "ci95", "seed_sd", "difference", "difference_ci95"]
        writer.writerow(["model", "seeds", *settings, "training_classes", *figures])
        for name, cells in self.rows.items():
            for cell in cells.values():
                mean, versus = cell.mean, cell.comparison
                values = [mean.accuracy, mean.ci95, cell.seed_deviation]
                values += [versus.difference, versus.ci95] if versus else [None, None]
                writer.writerow(
                    [
                        _no_formula(name),
                        cell.seeds,
                        *(getattr(mean, setting) for setting in settings),
                        len(mean.training_classes),
                        *(None if value is None else round(value, 4) for value in values),
                    ]
                )
        return text.getvalue().removesuffix("\n")

    def _lines(self) -> list[list[str]]:
        """The header and the rows, as plain text."""
        rows = [self._columns(name) for name in self.rows]
        return [[heading for heading, _ in rows[0]], *([text for _, text in row] for row in rows)]

    def _columns(self, name: str) -> list[tuple[str, str]]:
        """A row's texts, each with the heading of its column."""
        every = [cell for cells in self.rows.values() for cell in cells.values()]
        several_seeds = any(cell.seeds > 1 for cell in every)
        first = next(iter(self.rows[name].values()))
        columns = [("Model", name)]
        if several_seeds:
            columns.append(("Seeds", str(first.seeds)))
        # What differs between the rows' settings stands beside their figures.
        if len({_pixels(cell.mean) for cell in every}) > 1:
            columns.append(("Pixels", _pixels(first.mean)))
        if any(cell.mean.training_classes for cell in every):
            columns.append(("Classes seen in training", str(len(first.mean.training_classes))))
        for shots, cell in self.rows[name].items():
            columns.append((f"{shots}-shot", f"{cell.mean.accuracy:.2f} ± {cell.mean.ci95:.2f}"))
            if several_seeds:
                deviation = cell.seed_deviation
                columns.append(("SD of seeds", "" if deviation is None else f"{deviation:.2f}"))
            if self.baseline is not None:
                versus = cell.comparison
                text = f"{versus.difference:+.2f} ± {versus.ci95:.2f}" if versus else ""
                columns.append((f"vs {self.baseline}", text))
        return columns

    def _caption(self) -> str:
        result = next(iter(next(iter(self.rows.values())).values())).mean
        return (
            f"{result.ways}-way accuracy in % on {result.describe_classes()}, "
            f"{'cropped' if result.cropped else 'uncropped'}, with {result.statistics} statistics. "
            f"Every model has the same {result.episodes:,} episodes of {result.queries} queries a "
            "class, and ± is the 95% interval over those episodes."
        )


def _mean(seeds: Sequence[Result]) -> Result:
    percents = torch.tensor([result.accuracies for result in seeds], dtype=torch.float64).mean(0)
    accuracy, ci95 = Accuracy.of(percents / 100)
    return replace(seeds[0], accuracy=accuracy, ci95=ci95, accuracies=percents.tolist())


def _pixels(result: Result) -> str:
    whole = result.resize == result.image_size
    return str(result.image_size) if whole else f"{result.image_size} of {result.resize}"


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    # Two hyphens in a row would be set as a dash.
    escaped = "".join(LATEX_ESCAPES.get(c, c) for c in _one_line(text))
    return re.sub("-(?=-)", "-{}", escaped)


def _no_formula(text: str) -> str:
    """A spreadsheet would run a field that starts with one of these signs as a formula."""
    text = _one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
