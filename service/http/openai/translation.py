"""What OpenAI's bodies ask for."""

from typing import Any

from pissa_serve.service.http.openai.bodies import ChatBody, CompletionBody, Message, SamplingBody
from pissa_serve.service.operations.completions import Wanted
from pissa_serve.service.operations.text.prompts import Chat


def read_completion(body: CompletionBody) -> Wanted:
    return Wanted(body.prompt, body.n, body.max_tokens, body.stop, body.logprobs, body.echo, body.stream, _rest(body))


def read_chat(body: ChatBody) -> Wanted:
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
    messages = list(map(_message, body.messages))
    chat = Chat(messages, tools, not body.parallel_tool_calls, body.reasoning_effort, body.chat_template_kwargs)
    max_tokens = body.max_completion_tokens if body.max_tokens is None else body.max_tokens
    alternatives = body.top_logprobs if body.logprobs else None
    return Wanted([chat], body.n, max_tokens, body.stop, alternatives, False, body.stream, _rest(body))


def _message(message: Message) -> dict[str, Any]:
    """Templates know the developer as the system, and some take even an empty list for a tool call."""
    fields = message.model_dump(exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"})
    return fields | {"role": "system" if message.role == "developer" else message.role}


def _rest(body: SamplingBody) -> dict[str, Any]:
    return {
        "temperature": body.temperature if body.top_p else 0,  # a nucleus of nothing is the likeliest token
        "top_p": body.top_p or 1,
        "top_k": body.top_k if body.top_k > 0 else None,
        "seed": None if body.seed is None else body.seed % 2**63,
        "ignore_eos": body.ignore_eos,
    }
