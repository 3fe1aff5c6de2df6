"""Ingesting KV events from vLLM's own publisher, against the time its manager takes to make them.

python -m tests.benchmarks.kv_events PYTHON_WITH_VLLM
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from whymiss import listen

REQUESTS = 5_000


def free_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def main(python):
    endpoint, replay = free_endpoint(), free_endpoint()
    with subprocess.Popen(
        [python, Path(__file__).with_name("vllm_publisher.py"), str(REQUESTS), endpoint, replay],
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as vllm:
        line = next(line for line in vllm.stdout if line.startswith("report "))
        report = json.loads(line.removeprefix("report "))
        began, deadline = time.process_time(), time.monotonic() + 120
        with listen(endpoint, bind=True, replay=replay) as listener:
            print(file=vllm.stdin, flush=True)
            while listener.messages < REQUESTS and time.monotonic() < deadline:
                time.sleep(0.05)
        seconds = time.process_time() - began
        vllm.communicate("\n")

    copies = dict(zip(listener.blocks["hash"], listener.blocks["copies"], strict=True))
    assert listener.complete, listener.notes
    assert copies == Counter(report["cached"])
    print(f"{report['events']:,} events; all {len(copies):,} cached blocks equal vLLM's own")
    print(f"vLLM's manager: {report['seconds']:.2f} CPU s")
    print(f"whymiss, sockets included: {seconds:.2f} CPU s")
    print(f"ratio: {report['seconds'] / seconds:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
