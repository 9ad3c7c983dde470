"""Draws the demo's synthetic birds: one body plan, with species that differ in small parts."""

import io
import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

from toan.data.folders import visible
from toan.errors import InputError
from toan.files import locked, user_path

CLASSES = 48  # 29 for training, 7 for validation and 12 for testing under the default split
IMAGES = 24  # enough for 5 shots and 15 queries
SIZE = 168
OVERSAMPLING = 2  # Pillow's shapes have hard edges, so they are drawn larger and scaled down

Colour = tuple[int, int, int]
Point = tuple[float, float]

PLUMAGE: tuple[Colour, ...] = (
    (216, 48, 44),
    (250, 206, 44),
    (40, 104, 216),
    (36, 164, 88),
    (156, 68, 188),
    (32, 32, 40),
    (250, 250, 246),
)
BACK, BELLY, DARK, BARK = (140, 120, 100), (216, 204, 184), (44, 38, 36), (104, 84, 68)
SKIES: tuple[Colour, ...] = ((176, 202, 222), (184, 206, 172), (222, 210, 186), (196, 200, 206))
LEAVES: tuple[Colour, ...] = ((146, 176, 138), (172, 190, 146), (204, 214, 196), (190, 182, 150))


@dataclass(frozen=True)
class Species:
    colours: tuple[Colour, ...]  # of the crown, the throat, the wing and the tail
    beak: float  # its length
    wing_bars: int
    crest: bool


def write_synthetic(folder: str | os.PathLike[str], seed: int = 0) -> Path:
    """Write the set as class folders and return `folder`, which may hold only an earlier copy."""
    folder = user_path(folder)
    names = [f"synthetic_{number:02}" for number in range(CLASSES)]
    if folder.exists() and any(entry.name not in names for entry in visible(folder)):
        raise InputError(f"{folder} already holds other files; choose a new folder")
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "synthetic"):
        for name, species in zip(names, _invent_species(rng), strict=True):
            (folder / name).mkdir(exist_ok=True)
            for number in range(IMAGES):
                _photograph(species, rng).save(jpeg := io.BytesIO(), "JPEG", quality=92)
                path = folder / name / f"{number:02}.jpg"
                # A file that is right stays untouched, as another command may be reading it.
                if not path.exists() or path.read_bytes() != jpeg.getvalue():
                    path.write_bytes(jpeg.getvalue())
    return folder


def _invent_species(rng: random.Random) -> list[Species]:
    """Any two species differ in the colours of at least three of their four parts.

    The parts lie on a line a + b * part modulo a prime, and two lines meet at most once. Each part
    reads the palette in its own order, so that the rule can't be seen.
    """
    prime = len(PLUMAGE)
    palettes = [rng.sample(PLUMAGE, prime) for _ in range(4)]
    lines = rng.sample([(a, b) for a in range(prime) for b in range(prime)], CLASSES)
    return [
        Species(
            tuple(palette[(a + b * part) % prime] for part, palette in enumerate(palettes)),
            beak=rng.uniform(0.14, 0.3),
            wing_bars=rng.randrange(3),
            crest=rng.random() < 0.4,
        )
        for a, b in lines
    ]


def _oval(x: float, y: float, rx: float, ry: float, arc: Point = (0, 360)) -> list[Point]:
    angles = (math.radians(arc[0] + (arc[1] - arc[0]) * step / 32) for step in range(33))
    return [(x + rx * math.cos(angle), y + ry * math.sin(angle)) for angle in angles]


def _turn(points: Sequence[Point], degrees: float, to: Point = (0, 0)) -> list[Point]:
    """Turn clockwise about the origin, then move the origin to `to`. The y axis points down."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return [(to[0] + x * cos - y * sin, to[1] + x * sin + y * cos) for x, y in points]


def _bird(species: Species, rng: random.Random) -> list[tuple[list[Point], Colour]]:
    """Return the polygons, back to front, of a perched bird that faces right, within about ±1."""
    crown, throat, wing, tail = species.colours
    lean, nod = rng.uniform(-38, -5), rng.uniform(-18, 22)
    neck, shoulder, rump = _turn([(0.46, -0.2), (0.2, -0.08), (-0.42, 0)], lean)
    flap, wag = lean + rng.uniform(-6, 32), lean + rng.uniform(-5, 35)

    shapes = [(_turn([(-2, 0.6), (2, 0.62), (2, 0.68), (-2, 0.7)], rng.uniform(-5, 5)), BARK)]
    for x in (-0.1, 0.08):
        shapes.append(([(x, 0.2), (x + 0.04, 0.2), (x + 0.08, 0.64), (x + 0.05, 0.64)], DARK))
    for fan in (-11, 11, 0):
        shapes.append((_turn(_oval(-0.24, 0, 0.34, 0.085), wag + fan, rump), tail))
    shapes.append((_turn(_oval(0, 0, 0.56, 0.38), lean), BACK))
    shapes.append((_turn(_oval(0, 0, 0.56, 0.38, (-15, 165)), lean), BELLY))

    head = [([(0.22, -0.07), (0.26 + species.beak, 0.02), (0.22, 0.09)], DARK)]
    if species.crest:
        head.append(([(0.12, -0.25), (-0.3, -0.46), (-0.24, -0.1)], crown))
    head.append((_oval(0, 0, 0.29, 0.28), BACK))
    head.append((_oval(0, 0, 0.3, 0.3, (170, 345)), crown))
    head.append((_oval(0.03, 0.26, 0.2, 0.19), throat))
    head.append((_oval(0.11, -0.02, 0.062, 0.062), BELLY))
    head.append((_oval(0.115, -0.02, 0.042, 0.042), DARK))
    shapes += [(_turn(points, nod, neck), colour) for points, colour in head]

    feathers = [([*_oval(-0.2, 0, 0.26, 0.18, (-110, 110)), (-0.72, 0.02)], wing)]
    for x in (-0.16, -0.28)[: species.wing_bars]:
        feathers.append((_oval(x, 0, 0.022, 0.15), BELLY))
    return shapes + [(_turn(points, flap, shoulder), colour) for points, colour in feathers]


def _background(rng: random.Random, side: int) -> Image.Image:
    """Foliage out of focus: discs drawn small, blurred and enlarged."""
    image = Image.new("RGB", (48, 48), rng.choice(SKIES))
    draw = ImageDraw.Draw(image)
    for _ in range(10):
        x, y, radius = rng.uniform(0, 48), rng.uniform(0, 48), rng.uniform(3, 10)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), rng.choice(LEAVES))
    return image.filter(ImageFilter.BoxBlur(1.5)).resize((side, side), Image.Resampling.BILINEAR)


def _photograph(species: Species, rng: random.Random) -> Image.Image:
    side = SIZE * OVERSAMPLING
    image = _background(rng, side)
    draw = ImageDraw.Draw(image)
    scale, facing = side * rng.uniform(0.36, 0.45), rng.choice((-1, 1))
    left, top = side * rng.uniform(0.42, 0.58), side * rng.uniform(0.45, 0.62)
    light = rng.uniform(0.88, 1.08)
    for points, colour in _bird(species, rng):
        outline = [(left + facing * scale * x, top + scale * y) for x, y in points]
        draw.polygon(outline, tuple(min(round(value * light), 255) for value in colour))
    return image.reduce(OVERSAMPLING)
