"""Send the calls through each SDK.

Each sender takes the mock's address, and yields what the application passed and got back.
Libraries are imported late, because instrumentations must be set up first.
"""

from tests.exporters import providers
from tests.exporters.traffic import CALLS, SYSTEM, TOOL

KEY = "made-up-key"
GPT, CLAUDE, GEMINI = "gpt-5.6-terra", "claude-sonnet-4-6", "gemini-2.5-flash"
BEDROCK = "us.anthropic.claude-sonnet-4-6"
MAX_TOKENS = 256
MARKER = {"cache_control": {"type": "ephemeral"}}
OPENAI_TOOLS = [{"type": "function", "function": TOOL}]


def unwrapped(client):
    return client


def chat_messages(call, marked=False):
    system = [{"type": "text", "text": SYSTEM, **MARKER}] if marked else SYSTEM
    messages = [providers.openai_message(message) for message in call.messages]
    if marked and messages[-1]["role"] == "tool":
        messages[-1] |= MARKER
    elif marked:
        messages[-1]["content"] = [{"type": "text", "text": messages[-1]["content"], **MARKER}]
    return [{"role": "system", "content": system}, *messages]


def openai_client(url, wrap):
    import openai

    return wrap(openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0))


def openai_chat(url, wrap=unwrapped, stream=False):
    client = openai_client(url, wrap)
    for call in CALLS:
        request = {"model": GPT, "messages": chat_messages(call), "tools": OPENAI_TOOLS}
        request["max_completion_tokens"] = MAX_TOKENS
        if stream:
            request |= {"stream": True, "stream_options": {"include_usage": True}}
            yield request, [c.model_dump() for c in client.chat.completions.create(**request)]
        else:
            yield request, client.chat.completions.create(**request).model_dump()


def openai_stream(url, wrap=unwrapped):
    return openai_chat(url, wrap, stream=True)


def openai_responses(url, wrap=unwrapped):
    client = openai_client(url, wrap)
    for call in CALLS:
        request = {
            "model": GPT,
            "instructions": SYSTEM,
            "input": [providers.responses_item(message) for message in call.messages],
            "tools": [{"type": "function", **TOOL}],
            "max_output_tokens": MAX_TOKENS,
        }
        yield request, client.responses.create(**request).model_dump()


def anthropic(url, wrap=unwrapped, stream=False):
    from anthropic import Anthropic

    client = wrap(Anthropic(base_url=url, api_key=KEY, max_retries=0))
    tool = {"name": TOOL["name"], "description": TOOL["description"]}
    for call in CALLS:
        messages = [
            {"role": m.role.replace("tool", "user"), "content": [providers.anthropic_block(m)]}
            for m in call.messages
        ]
        messages[-1]["content"][-1] |= MARKER
        request = {
            "model": CLAUDE,
            "system": [{"type": "text", "text": SYSTEM, **MARKER}],
            "messages": messages,
            "tools": [{**tool, "input_schema": TOOL["parameters"]}],
            "max_tokens": MAX_TOKENS,
        }
        if stream:
            request["stream"] = True
            yield request, [event.model_dump() for event in client.messages.create(**request)]
        else:
            yield request, client.messages.create(**request).model_dump()


def anthropic_stream(url, wrap=unwrapped):
    return anthropic(url, wrap, stream=True)


def gemini(url, wrap=unwrapped):
    from google.genai import Client, types

    client = wrap(Client(api_key=KEY, vertexai=False, http_options={"base_url": url}))
    config = types.GenerateContentConfig(
        system_instruction=SYSTEM,
        tools=[types.Tool(function_declarations=[TOOL])],
        max_output_tokens=MAX_TOKENS,
    )
    for call in CALLS:
        contents = [types.Content(**providers.gemini_content(m)) for m in call.messages]
        response = client.models.generate_content(model=GEMINI, contents=contents, config=config)
        request = {"model": GEMINI, "contents": [one.model_dump(mode="json") for one in contents]}
        yield request | {"config": config.model_dump(mode="json")}, response.model_dump(mode="json")


def bedrock(url):
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    tool = {"name": TOOL["name"], "description": TOOL["description"]}
    tool["inputSchema"] = {"json": TOOL["parameters"]}
    point = {"cachePoint": {"type": "default"}}
    for call in CALLS:
        messages = [providers.bedrock_message(message) for message in call.messages]
        messages[-1]["content"].append(point)
        request = {
            "modelId": BEDROCK,
            "system": [{"text": SYSTEM}, point],
            "messages": messages,
            "toolConfig": {"tools": [{"toolSpec": tool}]},
            "inferenceConfig": {"maxTokens": MAX_TOKENS},
        }
        yield request, client.converse(**request)


def langchain(model, callbacks, marked=False):
    """Run the model in a chain, so that each call has a parent that holds the same messages."""
    from langchain_core.messages import convert_to_messages
    from langchain_core.prompts import ChatPromptTemplate

    prompt = ChatPromptTemplate([("placeholder", "{messages}")])
    chain = prompt | model.bind_tools(OPENAI_TOOLS, **(MARKER if marked else {}))
    for call in CALLS:
        messages = chat_messages(call)
        messages[0] = chat_messages(call, marked)[0]
        request = {"messages": convert_to_messages(messages)}
        config = {"callbacks": callbacks, "metadata": {"session_id": call.conversation}}
        yield request, chain.invoke(request, config)


def langchain_openai(url, callbacks=None):
    from langchain_openai import ChatOpenAI

    options = {"max_tokens": MAX_TOKENS, "max_retries": 0, "use_responses_api": False}
    return langchain(ChatOpenAI(model=GPT, base_url=f"{url}/v1", api_key=KEY, **options), callbacks)


def langchain_anthropic(url, callbacks=None):
    from langchain_anthropic import ChatAnthropic

    options = {"max_tokens": MAX_TOKENS, "max_retries": 0}
    model = ChatAnthropic(model=CLAUDE, base_url=url, api_key=KEY, **options)
    return langchain(model, callbacks, marked=True)
