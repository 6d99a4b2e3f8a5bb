"""A tenant's clients, and PEFT as the oracle for what they get."""

import httpx
import tinker
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from pissa_serve.clients import Client
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.database import Database
from tests.service.tinker.wire import datum
from tests.tiny_models import tiny_model

ADAM = tinker.AdamParams(learning_rate=3e-3, eps=1e-4, weight_decay=0.1, grad_clip_norm=5.0)


class User:
    def __init__(self, server):
        self.server, self.key, self.model = server, server.new_key().key, str(tiny_model("llama"))
        self.service = tinker.ServiceClient(base_url=server.url, api_key=self.key)
        self.rest = tinker.RestClient(base_url=server.url, api_key=self.key)
        self.native = Client(server.url, self.key)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.service.close("success").result()
        self.native.close()

    def trainer(self, suffix="", **settings):
        return self.service.create_lora_training_client(self.model + suffix, **{"rank": 4} | settings).result()

    def pissa_trainer(self):
        """The twin of `pissa_oracle`."""
        return self.trainer(":peft:pissa", train_unembed=False)

    def adapter(self, trainer):
        (info,) = self.native.list_adapters(name=trainer.model_id)
        return info

    def request(self, method, route, key=None, headers=None, **options):
        headers = {"X-API-Key": self.key if key is None else key} | (headers or {})
        return self.server.request(method, f"/api/v1{route}", "", headers, **options)

    def exported(self, trainer, folder):
        """The adapter as it is now, downloaded and loaded by PEFT."""
        path = trainer.save_weights_external(folder.name).result().path
        folder.mkdir()
        for name, url in self.rest.get_external_weights_urls(path).result().urls.items():
            (folder / name).write_bytes(fetch(url).raise_for_status().content)
        return PeftModel.from_pretrained(base_model(), folder, is_trainable=True)

    def backdate(self, table, rule, **values):
        """Stands in for the passing of time."""
        database = Database(Settings(data_dir=self.server.data_dir))
        with database.transaction() as session:
            assert session.query(table).where(rule).update(values)
        database.engine.dispose()


def fetch(url, **options):
    assert url.startswith("http://127.0.0.1:")
    return httpx.get(url, timeout=60, trust_env=False, **options)


def base_model():
    return AutoModelForCausalLM.from_pretrained(tiny_model("llama"), dtype=torch.float32)


def batch(seed, lengths=(7, 12, 3)):
    generator, data = torch.Generator().manual_seed(seed), []
    for length in lengths:
        ids, weights = torch.randint(131, (length + 1,), generator=generator), torch.rand(length, generator=generator)
        data.append(datum(ids[:-1].tolist(), target_tokens=ids[1:], weights=weights))
    return data


def column(data, name):
    return torch.cat([each.loss_fn_inputs[name].to_torch() for each in data])


def logprobs_under(model, data):
    logits = torch.cat([model(torch.tensor([each.model_input.to_ints()])).logits[0] for each in data])
    return logits.log_softmax(-1).gather(1, column(data, "target_tokens")[:, None])[:, 0]


def logprobs_in(output):
    return torch.cat([each["logprobs"].to_torch() for each in output.loss_fn_outputs])


def assert_same_model(trainer, model):
    data = batch(99)
    assert_close(logprobs_in(trainer.forward(data, "cross_entropy").result()), logprobs_under(model, data))


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected.detach(), atol=1e-4, rtol=1e-5)


class Oracle:
    """A PEFT model under torch's AdamW, with ADAM's settings."""

    def __init__(self, model):
        self.model, self.weights = model, [weight for weight in model.parameters() if weight.requires_grad]
        self.forget_moments()

    def forget_moments(self):
        betas = ADAM.beta1, ADAM.beta2
        self.optimizer = torch.optim.AdamW(self.weights, ADAM.learning_rate, betas, ADAM.eps, ADAM.weight_decay)

    def cross_entropy(self, data):
        return -(logprobs_under(self.model, data) * column(data, "weights")).sum()

    def step(self, loss):
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.weights, ADAM.grad_clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def pissa_oracle():
    """PEFT's own PiSSA. Its singular vectors may differ in sign, which changes no product that Adam reaches."""
    config = LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights="pissa")
    return Oracle(get_peft_model(base_model(), config))


def train_both(trainer, oracle, *seeds):
    """All steps are submitted before the first is awaited."""
    futures = [(trainer.forward_backward(batch(seed), "cross_entropy"), trainer.optim_step(ADAM)) for seed in seeds]
    for seed, (passed, stepped) in zip(seeds, futures, strict=True):
        loss = oracle.cross_entropy(batch(seed))
        assert_close(passed.result().metrics["loss:sum"], loss)
        assert_close(stepped.result().metrics["grad_norm"], oracle.step(loss))
    assert_same_model(trainer, oracle.model)
