"""Record the fixtures in tests/fixtures/exporters, or those whose names match the arguments.

Run `python -m tests.exporters.record` from the repository's root, with requirements.txt installed.
"""

import fnmatch
import gzip
import json
import os
import platform
import re
import socket
import sys
import tempfile
import threading
from multiprocessing import get_context
from pathlib import Path

from tests.exporters.server import Server
from tests.exporters.setups import SETUPS
from tests.exporters.traffic import CALLS

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests" / "fixtures" / "exporters"
# The whole environment, so that no library finds a real key, endpoint or proxy.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_LOG": "ERROR",
    "LITELLM_MODE": "PRODUCTION",  # otherwise it loads a .env file
    "OTEL_SERVICE_NAME": "tool-library",
    "TZ": "UTC",
}


def allow_only(server):
    """Refuse every connection and name look-up that is not for the mock."""

    def check(event, arguments):
        if event == "socket.connect" and arguments[1] != server.server_address:
            raise PermissionError(f"Only the mock may be reached, not {arguments[1]}")
        if event == "socket.getaddrinfo" and arguments[0] != server.server_address[0]:
            raise PermissionError(f"Only the mock may be reached, not {arguments[0]}")

    sys.addaudithook(check)


def scrubbed(text, server):
    text = text.replace(platform.platform(), "Linux")
    text = re.sub(rf"(?<![\w.-]){server.server_port}(?![\w.-])", "8000", text)
    for private in (ROOT, sys.prefix, sys.base_prefix, Path.cwd(), socket.gethostname()):
        assert not re.search(rf"(?<!\w){re.escape(str(private))}\b", text), (
            f"{private} is in the output"
        )
    return text


def record(name, home):
    os.environ.clear()
    os.environ.update(ENVIRONMENT, HOME=home)
    os.chdir(home)  # LangSmith records the git revision of the working folder
    server = Server()
    allow_only(server)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rows = SETUPS[name](server)
    assert rows, "Nothing was exported"
    assert len(server.pairs) == len(CALLS), f"The provider got {len(server.pairs)} calls"
    text = scrubbed("".join(json.dumps(row, default=str) + "\n" for row in rows), server)
    (FOLDER / f"{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def main(patterns):
    failed = []
    for name in SETUPS:
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            print(name, flush=True)
            # Instrumentations patch the SDKs for good, so each gets a process of its own.
            with tempfile.TemporaryDirectory() as home:
                process = get_context("spawn").Process(target=record, args=(name, home))
                process.start()
                process.join()
            if process.exitcode:
                failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
