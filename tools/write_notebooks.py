"""Write the notebooks from the tutorials. Run: python tools/write_notebooks.py"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOKS = {
    "docs/tutorial-layers.md": "notebooks/your_own_model.ipynb",
    "docs/forecasting.md": "notebooks/series.ipynb",
    "docs/tutorial-gpt.md": "notebooks/small_gpt.ipynb",
}
INSTALL = """# On Colab, write the repository's address in the next line, and remove its "#".
# %pip install "keras-attn[examples] @ git+ADDRESS\""""


def notebook(page: str | Path) -> str:
    """The page's Python blocks as code cells, and what lies between them as text, in JSON."""
    text = (ROOT / page).read_text("utf-8")
    parts = re.split(r"(?ms)^```python\n(.*?)^```$", text)
    parts[1:1] = [INSTALL, ""]
    cells = []
    for number, part in enumerate(parts):
        cell: dict = {"cell_type": "code", "execution_count": None, "outputs": []}
        if number % 2 == 0:
            cell = {"cell_type": "markdown"}
            # A notebook travels alone, so it has no pictures, and no links into the manual.
            part = re.sub(r"!\[[^]]*\]\([^)]*\)\n*", "", part)
            part = re.sub(r"\[([^]]*)\]\((?!https:)[^)]*\)", r"\1", part)
        if lines := part.strip().splitlines(keepends=True):
            cells.append({**cell, "id": f"cell-{number}", "metadata": {}, "source": lines})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    whole = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    for page, path in NOTEBOOKS.items():
        (ROOT / path).write_text(notebook(page), "utf-8")
