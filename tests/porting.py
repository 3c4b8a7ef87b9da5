"""The table rows of `docs/porting.md`, and the arrays that they use. This module does not import JAX."""

import re
from pathlib import Path

import numpy as np

PADDLE_RESULTS = Path(__file__).parent / "data/paddle_results.json"
PORTING_PAGE = Path(__file__).parents[1] / "docs/porting.md"

ARRAYS = {
    "x": np.arange(24, dtype=np.float32).reshape(4, 6),
    "v": np.arange(12, dtype=np.float32) + 50,
    "image": np.arange(216, dtype=np.float32).reshape(2, 3, 6, 6),
    "n": np.array([2, 0, 3, 1]),
    "ids": np.array([2, 2, 0, 1, 1, 1, 0, 2, 0, 0, 1, 2]),
}

# (library, its expression, the jops expression)
ROWS = [
    (section.split()[0], *expressions)
    for section in PORTING_PAGE.read_text("utf-8").split("\n## ")[1:]
    for expressions in re.findall(r"^\| `(.+?)` \| `(.+?)` \|", section, re.MULTILINE)
]
