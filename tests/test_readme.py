"""The README's examples, as they stand on the page."""

import re
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text()


def test_the_python_examples_run_and_give_the_shapes_that_their_comments_state():
    examples = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    for example in examples:
        exec(example, names)
    stated = re.findall(r"^(\w+) = .*# \[([\d, ]+)\]", "".join(examples), re.MULTILINE)
    assert stated
    for name, sizes in stated:
        assert list(names[name].shape) == [int(size) for size in sizes.split(",")]
