"""SARIF and JUnit XML for continuous integration. They contain locations and counts, and none of the text."""

from .builder import build_ci_report
from .junit import JUNIT_HEADER, write_junit
from .sarif import SARIF_HEADER, write_sarif
