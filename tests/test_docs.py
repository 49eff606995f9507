import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/models.md", "docs/pytorch.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks

    exec("\n".join(blocks), {"__name__": "example"})
