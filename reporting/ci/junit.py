"""Writes a `CiReport` as JUnit XML."""

from pathlib import Path
from xml.etree import ElementTree

from lmextract.base import atomic_write

from .report import UNREAD_RULE, CiReport

XML_DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>\n'
JUNIT_HEADER = XML_DECLARATION + b'<testsuites name="lmextract"'  # It marks an earlier export.
OUTCOME_TAGS = {"failures": "failure", "errors": "error", "skipped": "skipped"}  # By the attribute that counts them.


def write_junit(path: Path, report: CiReport) -> None:
    """Write `report` to `path` with a test case for each finding, each rule without findings, and each limit."""
    root = ElementTree.Element("testsuites", name="lmextract")
    suite = ElementTree.SubElement(root, "testsuite", name="lmextract")

    def add_test_case(category: str, name: str) -> ElementTree.Element:
        return ElementTree.SubElement(suite, "testcase", classname=f"lmextract.{category}", name=name)

    outcome_tag = "skipped" if report.is_within_threshold else "failure"
    for finding in report.findings:
        test_case = add_test_case(finding.rule, f"{finding.label} {finding.fingerprint}")
        for location in finding.locations[:1]:
            test_case.set("file", location.uri)
            if location.line_number:
                test_case.set("line", str(location.line_number))
        outcome = ElementTree.SubElement(test_case, outcome_tag, message=finding.message)
        outcome.text = "\n".join(map(str, finding.locations))
    violated_rules = {finding.rule for finding in report.findings}
    for rule in report.searched_rules:
        if rule not in violated_rules:
            add_test_case(rule, f"no {rule} leaks")

    input_test_case = add_test_case(UNREAD_RULE, "all input is read")
    if report.unread_messages:
        ElementTree.SubElement(input_test_case, "error", message=" ".join(report.unread_messages))
    for number, caveat in enumerate(report.caveats, 1):
        ElementTree.SubElement(add_test_case("caveat", f"caveat {number}"), "skipped", message=caveat)

    counts = {name: str(len(suite.findall(f"testcase/{tag}"))) for name, tag in OUTCOME_TAGS.items()}
    for element in (root, suite):
        element.attrib |= {"tests": str(len(suite)), **counts}
    ElementTree.indent(root)
    with atomic_write(path) as file:
        file.write(XML_DECLARATION + ElementTree.tostring(root, "unicode").encode() + b"\n")
