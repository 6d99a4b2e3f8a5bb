"""The two forms for a model without a chat template, and for each a template that prompts the model in that form."""

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.examples import Chat
from pissa_serve.service.commands.train.tokens.answers import Spans
from pissa_serve.service.commands.train.tokens.reasoning import inline

PAIR_TEMPLATE = r"""
{%- for message in messages %}
    {{- message.content }}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {%- set next = 'answer' if loop.last else loop.nextitem.content %}
    {%- if (add_generation_prompt or not loop.last) and message.content[-1:] | trim and next[:1] | trim %}
        {{- '\n' }}
    {%- endif %}
{%- endfor %}"""
CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {{- '' if loop.first else '\n\n' }}
    {{- ('system' if message.role == 'developer' else message.role) | capitalize }}{{ ': ' + message.content }}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"""


def plain_text(chat: Chat, eos: str) -> tuple[str, Spans]:
    if chat.tools or chat.variables or any(message.calls or message.role == "tool" for message in chat.messages):
        what = "chat_template_kwargs" if chat.variables else "tools"
        raise InvalidRequestError(f"{what} need a chat template. Name a tokenizer that has one with --tokenizer.")
    parts: list[str] = []
    size, spans = 0, []
    for message in chat.messages:
        content, role = inline(message), message.role.replace("developer", "system").capitalize()
        if chat.pair:
            lead = "\n" * bool(size and not (parts[-1][-1:].isspace() or content[:1].isspace()))
        else:
            lead, content = "\n\n" * bool(parts) + f"{role}:", f" {content}"
        parts.append(lead + content + eos * (message.role == "assistant"))
        start, size = size + len(lead), size + len(parts[-1])
        if message.trained:
            spans.append((start, size))
    return "".join(parts), spans
