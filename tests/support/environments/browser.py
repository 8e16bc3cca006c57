"""Headless Chromium, with no network where the machine allows that."""

import contextlib
import os
import shlex
import subprocess

from playwright.sync_api import expect, sync_playwright

from support.needs import need_program
from support.runs import PATIENCE_S

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-first-run",
]
expect.set_options(timeout=PATIENCE_S * 1000)


class Browser:
    """Notes every request, dialog and error of the pages that it opens."""

    def __init__(self, chromium):
        self._chromium = chromium
        self.requests, self.complaints = [], []

    def open(self, path, fragment="", **options):
        defaults = {"viewport": {"width": 1280, "height": 1200}, "timezone_id": "UTC"}
        page = self._chromium.new_page(**defaults | options)
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.complaints.append(error.stack))
        page.on("console", lambda message: self.complaints.append(message.text))
        page.on("dialog", lambda dialog: (self.complaints.append("a dialog"), dialog.dismiss()))
        page.goto(path.as_uri() + fragment)
        return page


@contextlib.contextmanager
def chromium(folder):
    command = [need_program("chromium", "chromium")]
    alone = [need_program("unshare", "util-linux"), "--net"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode == 0:
        command = alone + command
    starter = folder / "chromium"
    starter.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    starter.chmod(0o755)
    sandbox = os.geteuid() != 0  # Root cannot have one.
    with sync_playwright() as playwright:
        options = {"executable_path": starter, "args": _QUIET, "chromium_sandbox": sandbox}
        with contextlib.closing(playwright.chromium.launch(**options)) as launched:
            yield Browser(launched)
