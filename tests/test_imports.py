"""Imports run one way, across the whole repository."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import toan_kernels
from toan_kernels.nn import planning

ROOT = Path(__file__).parents[1]

# A part of toan imports only from itself and from the rows below its own.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"reproduce", "pictures"},
    {"training", "prediction"},
    {"evaluation"},
    {"runs"},
    {"models", "data"},
    {"runtime", "files"},
    {"errors"},
]
ROW = {part: row for row, parts in enumerate(LAYERS) for part in parts}

FOR_THE_MODEL = {
    "toan_kernels": [None, *toan_kernels.__all__],  # None is the package itself
    "toan_kernels.nn": [
        *("TOMM", "GPBP", "Embedding", "ConvBlock"),
        *("is_plain", "conv_norm", "conv3x3", "at_least_float32"),
    ],
    "toan_kernels.private": ["has_hooks"],
    "toan_kernels.nn.planning": planning.__all__,
    "toan_kernels.backends": ["Backend", "BACKENDS", "why_not", "choose"],
}


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def imports(package):
    """(importer, module, name) for each import, even inside a function. A module has no name."""
    for path in sorted((ROOT / package).rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        importer = ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((importer, alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = parts[: -node.level] if node.level else ()
                module = ".".join([*start, *filter(None, [node.module])])
                for alias in node.names:
                    whole = f"{module}.{alias.name}"
                    found = (whole, None) if is_module(whole) else (module, alias.name)
                    yield importer, *found


def top(module):
    return module.partition(".")[0]


def part(module):
    return [*module.split("."), "__init__"][1]


@pytest.mark.parametrize(
    ("package", "above"),
    [
        ("toan_kernels", {"toan", "benchmarks", "tests"}),
        ("toan", {"benchmarks", "tests"}),
    ],
)
def test_a_package_imports_nothing_above_it(package, above):
    assert [found for found in imports(package) if top(found[1]) in above] == []


def test_the_parts_of_toan_import_downwards():
    pairs = {(a, b) for a, b, _ in imports("toan") if top(b) == "toan" and part(a) != part(b)}
    assert len(pairs) > 50
    assert [(a, b) for a, b in sorted(pairs) if ROW[part(a)] >= ROW[part(b)]] == []


def test_toan_imports_only_what_the_kernels_declare():
    used = [found for found in imports("toan") if top(found[1]) == "toan_kernels"]
    assert len(used) > 10
    assert [(a, b, name) for a, b, name in used if name not in FOR_THE_MODEL.get(b, ())] == []


def test_a_back_end_only_computes():
    """It knows neither the ops' checks and autograd, nor the modules."""
    used = [(a, b) for a, b, _ in imports("toan_kernels") if top(b) == "toan_kernels"]
    from_back_ends = [(a, b) for a, b in used if part(a) == "backends"]
    assert len(from_back_ends) > 50
    assert [(a, b) for a, b in from_back_ends if part(b) in ("ops", "nn", "__init__")] == []
    assert [(a, b) for a, b in used if (part(a), part(b)) == ("ops", "nn")] == []


@pytest.mark.parametrize("package", ["toan", "toan_kernels", "benchmarks"])
def test_no_modules_import_each_other(package):
    graph = TopologicalSorter()
    for importer, module, _ in imports(package):
        if top(module) == package:
            graph.add(importer, module)
    assert len(list(graph.static_order())) > 10  # a cycle raises, and is named
