"""The published splits, as class numbers: copies of a data set differ in names, not numbers."""

import re
from dataclasses import dataclass

from toan.data.catalog import Catalog
from toan.data.listings import PARTS
from toan.data.names import name_some
from toan.errors import InputError

# The lists of DN4 (Li et al., CVPR 2019). That of CUB is its list of 2023; the one of 2019 differs.
# fmt: off
CUB_VAL = {16, 21, 23, 32, 34, 37, 60, 75, 89, 93, 100, 111, 119, 124, 128, 131, 148, 167, 170, 184}
CUB_TEST = {
    12, 13, 15, 25, 26, 36, 41, 46, 48, 49, 50, 51, 57, 58, 65, 69, 72, 82, 84, 87, 92, 95, 96, 98,
    101, 104, 116, 118, 121, 122, 132, 139, 141, 142, 143, 150, 155, 157, 168, 169, 172, 173, 175,
    176, 182, 185, 188, 190, 191, 197,
}
CARS_VAL = {20, 53, 58, 59, 83, 89, 99, 103, 139, 148, 153, 156, 169, 172, 176, 181, 188}
CARS_TEST = {
    2, 3, 4, 6, 10, 18, 21, 29, 30, 32, 38, 42, 46, 56, 60, 61, 63, 65, 69, 72, 81, 90, 91, 92, 98,
    108, 109, 112, 114, 117, 118, 124, 126, 133, 135, 136, 154, 158, 159, 160, 161, 163, 164, 178,
    186, 189, 191, 193, 194,
}
DOGS_TRAIN = {
    2085620, 2085782, 2086240, 2086646, 2086910, 2088238, 2088364, 2088466, 2088632, 2089078,
    2089973, 2090379, 2090721, 2091244, 2091831, 2092339, 2093256, 2093428, 2093647, 2093754,
    2093859, 2095314, 2095889, 2096051, 2096177, 2096437, 2097047, 2097209, 2097298, 2097474,
    2097658, 2098105, 2099267, 2099429, 2099712, 2099849, 2100236, 2100583, 2100735, 2100877,
    2101388, 2101556, 2102177, 2102318, 2104029, 2104365, 2105056, 2105162, 2105251, 2105855,
    2106166, 2106382, 2106662, 2107142, 2107312, 2107683, 2108000, 2108422, 2108915, 2109525,
    2109961, 2110063, 2110806, 2111129, 2111277, 2112018, 2112350, 2113624, 2115913, 2116738,
}
DOGS_VAL = {
    2085936, 2086079, 2087046, 2087394, 2088094, 2090622, 2091467, 2094258, 2098286, 2101006,
    2105641, 2106550, 2107574, 2108551, 2109047, 2112137, 2113023, 2113712, 2113978, 2115641,
}
DOGS_TEST = {
    2089867, 2091032, 2091134, 2091635, 2092002, 2093991, 2094114, 2094433, 2095570, 2096294,
    2096585, 2097130, 2098413, 2099601, 2102040, 2102480, 2102973, 2105412, 2105505, 2106030,
    2107908, 2108089, 2110185, 2110627, 2110958, 2111500, 2111889, 2112706, 2113186, 2113799,
}
# fmt: on


@dataclass(frozen=True)
class Numbering:
    """How a data set's class names hold their numbers."""

    title: str
    pattern: str  # matches the start of a name; its group is the number
    spelling: str
    example: str
    numbers: frozenset[int]


CUB = Numbering(
    "CUB's", r"([0-9]{3})\.", "{:03}", "001.Black_footed_Albatross", frozenset(range(1, 201))
)
CARS = Numbering("Stanford Cars'", r"([0-9]+)", "{:03}", "001", frozenset(range(1, 197)))
DOGS = Numbering(
    "Stanford Dogs'",
    r"n([0-9]{8})",
    "n{:08}",
    "n02085620-Chihuahua",
    frozenset(DOGS_TRAIN | DOGS_VAL | DOGS_TEST),
)
# The numbers for validation and for testing; the rest are for training.
PUBLISHED = {
    "cub_dn4": (CUB, CUB_VAL, CUB_TEST),
    "cub_closerlook": (CUB, set(range(2, 201, 4)), set(range(4, 201, 4))),
    "cub_frn": (CUB, set(range(1, 201, 4)), set(range(3, 201, 4))),
    # Bi-FRN (Wu et al., AAAI 2023) tests on FRN's classes, and trains on 30 of its validation ones.
    "cub_bifrn": (CUB, set(range(121, 201, 4)), set(range(3, 201, 4))),
    "dogs_dn4": (DOGS, DOGS_VAL, DOGS_TEST),
    "cars_dn4": (CARS, CARS_VAL, CARS_TEST),
}


def published_parts(catalog: Catalog, name: str) -> list[tuple[str, ...]]:
    """The catalog's training, validation and test classes."""
    numbering, val, test = PUBLISHED[name]
    # The official layouts of Cars name their classes, and keep the numbers beside the names.
    ids = {label: i for i, label in catalog.ids.items()} if catalog.name == "cars" else {}
    by_number: dict[int, str] = {}
    for label in catalog.classes:
        match = re.match(numbering.pattern, ids.get(label, label))
        number = int(match[1]) if match else 0
        if number not in numbering.numbers or number in by_number:
            raise InputError(
                f"split {name} needs {numbering.title} class names, one for each number as in "
                f"{numbering.example!r}, but {catalog.root} has {label!r}"
            )
        by_number[number] = label
    parts = []
    for part, numbers in zip(PARTS, (numbering.numbers - val - test, val, test), strict=True):
        missing = [numbering.spelling.format(n) for n in sorted(numbers) if n not in by_number]
        # A whole part may be absent, as in a copy of the test classes alone.
        if 0 < len(missing) < len(numbers):
            raise InputError(
                f"{catalog.root} lacks the {part} classes {name_some(missing)} of split {name}"
            )
        parts.append(tuple(by_number[n] for n in numbers if n in by_number))
    return parts
