"""Send the calls through LiteLLM's proxy, in process and with no database."""

import json
import os
import queue
from pathlib import Path

from tests.exporters import clients
from tests.exporters.clients import KEY
from tests.exporters.traffic import CALLS


def deployment(provider, url):
    aws = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY, "aws_region_name": "us-east-1"}
    model, options = {
        "openai": (clients.GPT, {"api_base": f"{url}/v1", "api_key": KEY}),
        "anthropic": (clients.CLAUDE, {"api_base": url, "api_key": KEY}),
        "gemini": (clients.GEMINI, {"api_base": f"{url}/v1beta", "api_key": KEY}),
        "bedrock": (f"converse/{clients.BEDROCK}", {"aws_bedrock_runtime_endpoint": url, **aws}),
    }[provider]
    parameters = {"model": f"{provider}/{model}", **options}
    return {"model_name": "assistant", "litellm_params": parameters}


def rows(provider, server, spend=False, truncated=False, redacted=False):
    """Return the standard logging payloads, or the rows that the spend logs' table would get."""
    if not truncated:
        os.environ["MAX_STRING_LENGTH_PROMPT_IN_DB"] = "100000"
    config = {
        "model_list": [deployment(provider, server.url)],
        "general_settings": {"master_key": f"sk-{KEY}", "store_prompts_in_spend_logs": True},
        "litellm_settings": {"turn_off_message_logging": redacted},
    }
    Path("config.yaml").write_text(json.dumps(config))
    os.environ["CONFIG_FILE_PATH"] = "config.yaml"

    import litellm
    from fastapi.testclient import TestClient
    from litellm.integrations.custom_logger import CustomLogger
    from litellm.proxy.proxy_server import app
    from litellm.proxy.spend_tracking.spend_tracking_utils import get_logging_payload

    logged = queue.Queue()

    class Logger(CustomLogger):
        async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
            if spend:
                logged.put(get_logging_payload(kwargs, response_obj, start_time, end_time))
            else:
                logged.put(kwargs["standard_logging_object"])

    with TestClient(app, headers={"Authorization": f"Bearer sk-{KEY}"}) as client:
        litellm.callbacks.append(Logger())
        for call in CALLS:
            request = {
                "model": "assistant",
                "messages": clients.chat_messages(call, provider in ("anthropic", "bedrock")),
                "tools": clients.OPENAI_TOOLS,
                "max_tokens": clients.MAX_TOKENS,
                "litellm_session_id": call.conversation,
            }
            response = client.post("/v1/chat/completions", json=request)
            assert response.is_success, response.text
        return [logged.get(timeout=30) for _ in CALLS]
