"""Set up each exporter, send the calls through it, and return the rows of its fixture."""

from functools import partial
from importlib import import_module

from tests.exporters import clients, litellm_proxy
from tests.exporters.clients import KEY
from tests.exporters.traffic import CALLS


def wire(send, server):
    list(send(server.url))
    return server.pairs


def dump(send, server):
    return [{"request": request, "response": response} for request, response in send(server.url)]


def spans(instrumentors, send, server):
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{server.url}/v1/traces")))
    trace.set_tracer_provider(provider)
    for module, name in instrumentors:
        getattr(import_module(module), name)().instrument(tracer_provider=provider)
    list(send(server.url))
    provider.shutdown()
    return server.spans


def openinference(send, *libraries):
    names = {"google_genai": "GoogleGenAI", "langchain": "LangChain", "openai": "OpenAI"}
    found = [
        (f"openinference.instrumentation.{one}", names.get(one, one.title()) + "Instrumentor")
        for one in libraries
    ]
    return partial(spans, found, send)


def openllmetry(send, *libraries):
    names = {"google_generativeai": "GoogleGenerativeAi", "openai": "OpenAI"}
    found = [
        (f"opentelemetry.instrumentation.{one}", names.get(one, one.title()) + "Instrumentor")
        for one in libraries
    ]
    return partial(spans, found, send)


def langsmith(send, wrapper, server, parent=False):
    from langsmith import Client, traceable, tracing_context, wrappers

    client = Client(server.url, api_key=KEY, auto_batch_tracing=False)
    with tracing_context(enabled=True, client=client, project_name="tool-library"):
        sent = send(server.url, getattr(wrappers, wrapper)) if wrapper else send(server.url)
        answer_each(sent, traceable(run_type="llm") if parent else clients.unwrapped)
    if not wrapper:
        import_module("langchain_core.tracers.langchain").wait_for_all_tracers()
    return list(server.runs.values())


def langfuse(send, integration, server, parent=False):
    from langfuse import Langfuse, observe

    client = Langfuse(public_key="pk-made-up", secret_key=KEY, base_url=server.url)
    module = import_module(f"langfuse.{integration}")  # langfuse.openai patches the SDK
    callbacks = [[module.CallbackHandler()]] if integration == "langchain" else []
    decorate = observe(as_type="generation") if parent else clients.unwrapped
    answer_each(send(server.url, *callbacks), decorate)
    client.shutdown()
    return server.spans


def answer_each(sent, decorate):
    """Make each call inside a function of the application's, which `decorate` may trace."""

    @decorate
    def answer(messages):
        return next(sent)[1]

    for call in CALLS:
        answer(messages=clients.chat_messages(call))


SDKS = {
    "openai-chat": clients.openai_chat,
    "openai-stream": clients.openai_stream,
    "openai-responses": clients.openai_responses,
    "anthropic": clients.anthropic,
    "anthropic-stream": clients.anthropic_stream,
    "gemini": clients.gemini,
    "bedrock": clients.bedrock,
}
CHAINS = {"openai": clients.langchain_openai, "anthropic": clients.langchain_anthropic}

SETUPS = {}
for name, send in SDKS.items():
    library = name.split("-")[0]
    SETUPS[f"wire-{name}"] = partial(wire, send)
    SETUPS[f"sdk-{name}"] = partial(dump, send)
    SETUPS[f"openinference-{name}"] = openinference(send, library.replace("gemini", "google_genai"))
    SETUPS[f"openllmetry-{name}"] = openllmetry(
        send, library.replace("gemini", "google_generativeai")
    )
    if library != "bedrock":
        SETUPS[f"langsmith-{name}"] = partial(langsmith, send, f"wrap_{library}")
    if library == "openai":
        SETUPS[f"langfuse-{name}"] = partial(langfuse, send, "openai")
for name, send in CHAINS.items():
    SETUPS[f"langsmith-langchain-{name}"] = partial(langsmith, send, None)
    SETUPS[f"langfuse-langchain-{name}"] = partial(langfuse, send, "langchain")
    SETUPS[f"openinference-langchain-{name}"] = openinference(send, "langchain")
    SETUPS[f"openllmetry-langchain-{name}"] = openllmetry(send, "langchain")
    SETUPS[f"openinference-twice-{name}"] = openinference(send, "langchain", name)
SETUPS["langsmith-nested"] = partial(langsmith, clients.openai_chat, "wrap_openai", parent=True)
SETUPS["langfuse-nested"] = partial(langfuse, clients.openai_chat, "openai", parent=True)
for name in ("openai", "anthropic", "gemini", "bedrock"):
    SETUPS[f"litellm-{name}"] = partial(litellm_proxy.rows, name)
    SETUPS[f"litellm-spend-{name}"] = partial(litellm_proxy.rows, name, spend=True)
SETUPS["truncated-litellm-spend"] = partial(
    litellm_proxy.rows, "openai", spend=True, truncated=True
)
SETUPS["redacted-litellm"] = partial(litellm_proxy.rows, "openai", redacted=True)
