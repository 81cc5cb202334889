"""A document as one self-contained HTML page."""

import base64
import io
from collections.abc import Callable
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt

from fa_pymc.io.writing import replacing
from fa_pymc.report.document import Document, cells


def write_page(document: Document, path: Path) -> None:
    source = (files("fa_pymc.report") / "page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        source
    )
    page = template.render(document=document, cells=cells, image=_image, version=version("fa-pymc"))
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _image(draw: Callable[[], Any]) -> str:
    figure, buffer = draw().viz["figure"].item(), io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    plt.close(figure)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
