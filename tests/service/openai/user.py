"""A tenant with the stock client, and transformers to compare with."""

import functools
import warnings

import openai
import torch
from sqlalchemy import select
from transformers import AutoModelForCausalLM, AutoTokenizer

from pissa_serve.clients import Client
from pissa_serve.service.records.tables import RequestRow
from tests.tiny_models import tiny_chat_model

QUESTION = [{"role": "user", "content": "Grüße! 你好?"}]


class User:
    def __init__(self, server):
        made = server.new_key()
        self.server, self.key, self.tenant = server, made.key, made.tenant
        self.native, self.openai = Client(server.url, made.key), stock_client(server, made.key)
        self.chat = functools.partial(
            self.openai.chat.completions.create, model="chat", messages=QUESTION, temperature=0
        )

    def complete(self, **settings):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # as the client calls this route
            return self.openai.completions.create(**{"model": "chat", "temperature": 0} | settings)

    def requests(self, kind):
        """Each one's status, or its error's code."""
        own = select(RequestRow.status, RequestRow.error).filter_by(tenant=self.tenant, kind=kind)
        with self.server.records() as session:
            return [row.error["code"] if row.error else row.status for row in session.execute(own)]


def stock_client(server, key):
    plain = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=plain)


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(tiny_chat_model())


def base_model():
    return AutoModelForCausalLM.from_pretrained(tiny_chat_model()).requires_grad_(False)


def chat_tokens(messages=QUESTION):
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def greedy(model, prompt, count):
    return model.generate(input_ids=torch.tensor([prompt]), do_sample=False, max_new_tokens=count)[0, len(prompt) :]


def greedy_text(model, prompt, count):
    return tokenizer().decode(greedy(model, prompt, count), skip_special_tokens=True)


def texts_of(chunks):
    """Of a stream of either kind: each choice's text and its one finish reason."""
    texts, reasons = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert choice.index not in reasons
        piece = choice.delta.content or "" if hasattr(choice, "delta") else choice.text
        texts[choice.index] = texts.get(choice.index, "") + piece
        reasons |= {choice.index: choice.finish_reason} if choice.finish_reason else {}
    return [(texts[index], reasons[index]) for index in range(len(texts))]
