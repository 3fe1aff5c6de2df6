"""A real JupyterLab server on loopback, and a notebook open in it."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import nbformat

MINUTE = 60_000
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
PANEL = "jupyterapp.shell.currentWidget"


class Notebook:
    def __init__(self, page):
        self.page = page

    def command(self, name, wait=True, **arguments):
        call = f"jupyterapp.commands.execute({json.dumps(name)}, {json.dumps(arguments)})"
        self.page.evaluate(f"async () => {{ {'await' if wait else ''} {call}; }}")

    def run_all(self, wait=True):
        self.command("notebook:run-all-cells", wait)

    def run(self, index, wait=True):
        self.page.evaluate(f"{PANEL}.content.activeCellIndex = {index}")
        self.command("notebook:run-cell", wait)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def index_of(self, id):
        return self.page.evaluate(f"[...{PANEL}.content.model.cells].map(c => c.id)").index(id)

    def save(self):
        """Save the notebook, and return its path."""
        self.page.evaluate(f"{PANEL}.context.save()")
        return self.page.evaluate(f"{PANEL}.context.path")

    def export(self, file):
        """Export as HTML, with the dialog at its defaults."""
        self.command("notebook:export-to-format", wait=False, format="html")
        with self.page.expect_download() as download:
            self.page.locator(".jp-Dialog .jp-mod-accept").click()
        download.value.save_as(file)
        return file

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea")

    def widget(self, index):
        """A cell's widget, without the hidden still copy that repeats what it shows."""
        return self.output(index).locator(".wm-live").first

    def errors(self):
        """The exceptions that cells have raised."""
        cells = self.page.evaluate(f"{PANEL}.content.model.toJSON()")["cells"]
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        return [f"{o['ename']}: {o['evalue']}" for o in outputs if o["output_type"] == "error"]

    def theme(self, name):
        """`name` is "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_function(f"document.body.dataset.jpThemeName == 'JupyterLab {name}'")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


class Lab:
    def __init__(self, folder, url, token):
        self.folder, self.url, self.token = folder, url, token

    def open(self, page, path):
        """Open a notebook under `self.folder`, and wait for its kernel."""
        workspace = secrets.token_hex(4)
        page.goto(f"{self.url}/lab/workspaces/{workspace}/tree/{path}?token={self.token}")
        kernel = f"window.jupyterapp && {PANEL}?.sessionContext?.session?.kernel"
        page.wait_for_function(
            f"({kernel})?.connectionStatus == 'connected' && ({kernel})?.status == 'idle'",
            timeout=3 * MINUTE,
        )
        page.evaluate("jupyterapp.shell.collapseLeft()")
        return Notebook(page)

    def new(self, page, *cells):
        """Open a new notebook of these code cells in notebooks/, so that "../data" works."""
        path = f"notebooks/{secrets.token_hex(4)}.ipynb"
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(cell) for cell in cells],
            metadata={"kernelspec": KERNEL},
        )
        nbformat.write(notebook, self.folder / path)
        return self.open(page, path)

    def stop_kernels(self):
        for session in json.loads(self.request("/api/sessions")):
            self.request(f"/api/sessions/{session['id']}", "DELETE")

    def request(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(self.url + path, headers=headers, method=method)
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.read()


@contextmanager
def serving(scratch, command=(sys.executable, "-m", "whymiss")):
    """Run `whymiss lab` in a new folder under `scratch`, with settings of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    lab = Lab(scratch / "work", f"http://127.0.0.1:{port}", secrets.token_hex(16))
    flags = [
        "--no-browser",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={lab.token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    log = scratch / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "lab", str(lab.folder), *flags],
            env=os.environ | _private_settings(scratch),
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        _wait_until_up(lab, server, log)
        yield lab
    finally:
        server.terminate()
        server.wait(60)


def _private_settings(scratch):
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    names += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    settings = {
        "apputils-extension/notification": {"fetchNews": "false"},
        # Otherwise cells out of sight are not in the page.
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        file = scratch / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    return {name: str(scratch / name) for name in names}


def _wait_until_up(lab, server, log):
    deadline = time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        try:
            lab.request("/api/status")
            return
        except OSError:
            time.sleep(0.2)
    raise AssertionError(f"JupyterLab did not start:\n{log.read_text()}")
