"""Links and printing of a report in Firefox, driven through WebDriver BiDi, since Playwright needs its own build."""

import base64
import itertools
import json
import os
import re
import shutil
import subprocess

import pypdfium2
import pytest
from websockets.sync.client import connect

from lmextract.attack import run_audit, write_report
from lmextract.data import Sources
from lmextract.engine import Engine

WAIT_FOR_LAYOUT = "await new Promise(resolve => setTimeout(() => requestAnimationFrame(resolve), 300));"


class FirefoxTab:
    def __init__(self, connection):
        self._connection = connection
        self._command_ids = itertools.count()
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.getTree")["contexts"][0]["context"]

    def open_url(self, url):
        for target_url in ("about:blank", url):
            self._send_command("browsingContext.navigate", context=self._context, url=target_url, wait="complete")

    def run_script(self, body):
        """Run the JavaScript function `body` once the page has settled, and return its primitive result."""
        expression = f"(async () => {{ {WAIT_FOR_LAYOUT} {body} }})()"
        response = self._send_command(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=True
        )
        assert response["type"] == "success", response
        return response["result"].get("value")

    def print_to_text(self):
        content = base64.b64decode(self._send_command("browsingContext.print", context=self._context)["data"])
        return "\n".join(page.get_textpage().get_text_bounded() for page in pypdfium2.PdfDocument(content))

    def _send_command(self, method, **parameters):
        self._connection.send(json.dumps({"id": next(self._command_ids), "method": method, "params": parameters}))
        response = json.loads(self._connection.recv(timeout=120))
        assert response["type"] == "success", response
        return response["result"]


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs firefox on PATH")
    profile = tmp_path_factory.mktemp("firefox")
    command = [executable, "--headless", "--offline", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"HOME": profile}) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if line.startswith("WebDriver BiDi listening"))
            with connect(f"{url}/session", max_size=None, proxy=None) as connection:
                yield FirefoxTab(connection)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def report(audit_dataset, tmp_path_factory):
    """Return the URL of an audit's report, and its number of findings, which exceeds one page of the list."""
    engine = Engine(audit_dataset.tuned, "cpu", "float32")
    audit = run_audit(engine, Sources(audit_dataset.directory / "chats.jsonl"), tmp_path_factory.mktemp("audit"))
    assert len(audit.table()) > 45
    return write_report(audit.path).as_uri(), len(audit.table())


def test_link_opens_on_finding(tab, report):
    url, _ = report
    tab.open_url(f"{url}#45")
    assert tab.run_script("""
        const top = document.getElementById('45').getBoundingClientRect().top;
        return top >= document.getElementById('toolbar').getBoundingClientRect().bottom - 1 && top < innerHeight;
    """)


def test_back_restores_filter_and_position(tab, report):
    url, _ = report
    get_state = (
        "return [document.getElementById('filter').value, document.getElementById('30')?.getBoundingClientRect()"
    )
    get_state += ".top.toFixed(0)].join();"
    tab.open_url(url)
    tab.run_script("document.getElementById('30').scrollIntoView({block: 'center'});")
    expected = tab.run_script(get_state)

    tab.run_script("""
        [...document.getElementById('30').querySelectorAll('a')].find(a => a.text.includes('in document')).click();
    """)
    assert tab.run_script(get_state).startswith("documents")
    tab.run_script("history.back();")

    assert tab.run_script(get_state) == expected


def test_printed_pdf_has_every_finding(tab, report):
    url, finding_count = report
    tab.open_url(url)
    printed_numbers = set(map(int, re.findall(r"#(\d+)", tab.print_to_text())))
    assert printed_numbers >= set(range(1, finding_count + 1))
