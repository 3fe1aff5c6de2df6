"""Stand in for the providers, an OTLP collector and LangSmith, and keep what each is sent."""

import base64
import gzip
import json
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.exporters import providers
from tests.exporters.traffic import CALLS


def otlp_json(data):
    """Convert an upload to OTLP's JSON, which differs from protobuf's in its ids and enums."""
    upload = MessageToDict(ExportTraceServiceRequest.FromString(data), use_integers_for_enums=True)
    for resource in upload["resourceSpans"]:
        for scope in resource["scopeSpans"]:
            for span in scope["spans"]:
                for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
                    span[key] = base64.b64decode(span[key]).hex()
    return upload


def event_text(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pairs, self.spans, self.runs = [], [], {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send("{}")  # LangSmith asks for the server's features

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            data = gzip.decompress(data)
        if self.path.endswith("/v1/traces"):
            self.server.spans.append(otlp_json(data))
            self.send("", "application/x-protobuf")
        elif self.path.startswith("/runs"):
            # A run is posted when it starts and patched when it ends. A null changes nothing.
            run = json.loads(data)
            known = self.server.runs.setdefault(run["id"], run)
            known.update({key: value for key, value in run.items() if value is not None})
            self.send("{}")
        else:
            self.call_model(json.loads(data))

    def do_PATCH(self):
        self.do_POST()

    def call_model(self, body):
        number, start = len(self.server.pairs), datetime.now(UTC)
        call = CALLS[number]
        assert call.messages[-1].text in json.dumps(body), f"This is not call {number}"
        host, response = providers.answer(self.path.split("?")[0], number, call, body)
        if is_stream := isinstance(response, list):
            response = "".join(map(event_text, response))
        pair = {"timestamp": start.isoformat(), "url": host + self.path, "request": body}
        self.server.pairs.append({**pair, "status": 200, "response": response})
        time.sleep(0.02)  # so that times in milliseconds put the calls in order
        if is_stream:
            self.send(response, "text/event-stream")
        else:
            self.send(json.dumps(response))

    def send(self, text, kind="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def version_string(self):
        return "mock"

    def log_message(self, *_):
        pass
