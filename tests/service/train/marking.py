"""Tokenizers with any chat template, and what an example becomes under one."""

import re
from datetime import datetime

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pissa_serve.service.commands.train.reading.forms import Forms
from pissa_serve.service.commands.train.settings import TextColumns
from pissa_serve.service.commands.train.tokens.encoding import Encoder

TODAY = datetime(2020, 2, 3)
SPECIAL = re.compile(r"<\|[\w:.]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<\w+_of_\w+>|</s>|\[/?[A-Z_]{4,}\]")


def tokenizer_for(template):
    """One token for each byte, and one for each control token that the template spells."""
    core = Tokenizer(models.BPE({word: n for n, word in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(template)}))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def example_of(row, **columns):
    return Forms(TextColumns(**columns)).read(row)


def marked(tokenizer, example, plain=False, **options):
    """Each sequence of an example or a row as text, with its trained stretches in brackets."""
    texts = []
    example = example_of(example) if isinstance(example, dict) else example
    for passage in Encoder(tokenizer, plain, TODAY, **options).encode(example):
        flags, counts = torch.tensor(list(passage.trained)).unique_consecutive(return_counts=True)
        pieces = map(tokenizer.decode, torch.tensor(passage.tokens).split(counts.tolist()))
        texts.append("".join(f"⟦{piece}⟧" if flag else piece for flag, piece in zip(flags, pieces, strict=True)))
    return texts
