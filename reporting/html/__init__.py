"""A self-contained HTML report of a run, an audit or a probe."""

from .render import write_report
