"""Renders a report to HTML. Private text is embedded as JSON, and the scripts turn it only into text nodes."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path

from lmextract.base import atomic_write, wrap_errors
from lmextract.data import escape_unprintable
from lmextract.extraction import Run, load_or_compute_ranking
from lmextract.storage import REPORT_FILES

from ..loading import Result, open_result
from .examples_page import build_examples_page
from .findings_page import build_findings_page, build_outputs_page
from .run_page import build_run_page
from .view_model import ReportPage

SCRIPT_NAMES = ("entries.js", "chart.js", "list.js")  # They are concatenated in this order, and share one scope.


def write_report(folder: str | Path, redact: bool = False) -> Path:
    """Write `report.html` into `folder`, which holds a finished run, audit or probe, and return its path.

    With `redact`, write `report-redacted.html`, which contains none of the text. No other file is changed.
    """
    result = open_result(folder)
    page = _build_page(result)
    full_name, redacted_name = REPORT_FILES
    path = result.path / (redacted_name if redact else full_name)
    with atomic_write(path) as file:
        file.write(_render_html(page.redact() if redact else page).encode())
    return path


def _build_page(result: Result) -> ReportPage:
    """Return the page that suits the kind of `result`."""
    if isinstance(result, Run):
        return build_run_page(result, load_or_compute_ranking(result))
    with wrap_errors(f"the audit in {result.path} is damaged", KeyError, TypeError):
        if result.has_findings:
            return build_findings_page(result)
        return build_outputs_page(result) if result.subject == "probe" else build_examples_page(result)


def _render_html(page: ReportPage) -> str:
    """Return `page` as one HTML document with inline assets, which its content security policy allows by hash."""
    import jinja2

    assets = {"css": _read_asset("page.css"), "js": "\n".join(map(_read_asset, SCRIPT_NAMES))}
    hashes = {name: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for name, text in assets.items()}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["printable"] = escape_unprintable
    template = environment.from_string(_read_asset("page.html"))
    return template.render(page=page, data=page.to_dict(), assets=assets, hashes=hashes)


def _read_asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")
