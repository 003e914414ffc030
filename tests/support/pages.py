"""The code in the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
