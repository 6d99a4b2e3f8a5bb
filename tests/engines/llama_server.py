"""llama.cpp runs the README's command, and must give transformers' log-probabilities for the whole vocabulary."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import torch

from tests.actors.pissa.jobs import load_model
from tests.engines.gguf_models import write_gguf

PROGRAM = "llama-server"
TOKENS = [1, 17, 88, 5, 120, 43, 43, 9, 71, 30, 102, 64]
# Its defaults keep the attention cache in 16 bits.
_HERE = ["--offline", "--threads", "1", "--parallel", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]


@contextmanager
def serving(command, model, scratch):
    """Gives a client. `model` is transformers' original."""
    path = scratch / "model.gguf"
    write_gguf(model, path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command[command.index("--model") + 1] = str(path)
    with (scratch / "log").open("w") as log, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
        server = subprocess.Popen(
            [*command, *_HERE, "--host", "127.0.0.1", "--port", str(port)], stderr=log, stdout=log
        )
        try:
            while not _is_ready(client):
                assert server.poll() is None, (scratch / "log").read_text()[-1500:]
                time.sleep(0.1)
            yield client
        finally:
            server.kill()
            server.wait()


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def next_logprobs(client, tokens, count, adapter=True):
    """The likeliest `count` tokens after these, and their log-probabilities."""
    request = {"prompt": tokens, "n_predict": 1, "n_probs": count, "temperature": 0, "cache_prompt": False}
    request |= {} if adapter else {"lora": [{"id": 0, "scale": 0}]}
    answer = client.post("/completion", json=request).raise_for_status().json()
    top = answer["completion_probabilities"][0]["top_logprobs"]
    assert len(top) == count
    return [entry["id"] for entry in top], torch.tensor([entry["logprob"] for entry in top])


@torch.no_grad()
def largest_error(client, model, tokens, lengths, count, adapter=True):
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    found = {length: next_logprobs(client, tokens[:length], count, adapter) for length in lengths}
    return max(float((expected[length - 1, ids] - values).abs().max()) for length, (ids, values) in found.items())


@torch.no_grad()
def check(adapter, command, scratch):
    original, trained = load_model(adapter.model), adapter.trained_model(scratch)
    probe = TOKENS, (1, 4, len(TOKENS)), original.config.vocab_size
    with serving(command, original, scratch) as client:
        without, error = largest_error(client, original, *probe, False), largest_error(client, trained, *probe)
        effect = largest_error(client, original, *probe)
    # Gemma's activation is looked up in a table of 16-bit values.
    limit = 1e-2 if original.config.model_type == "gemma3_text" else 1e-4
    assert max(without, error) < limit and effect > 100 * limit, (without, error, effect)
    return error
