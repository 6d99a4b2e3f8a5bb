"""The simulated ranks. An adapter's weights are a checksum of every step that it has taken."""

import zlib
from array import array
from collections import Counter, OrderedDict
from typing import NamedTuple

from pissa_serve.actors.training.calls import News, Passed
from pissa_serve.clients.schemas.sampling import Sample, SampleResult
from pissa_serve.clients.schemas.training import StepResult


class Crash(Exception):
    pass


class Model(NamedTuple):
    weights: int = 0
    gradient: tuple = ()
    """The number and the tokens of each request in it."""
    steps: int = 0

    def with_pass(self, number, tokens):
        return self._replace(gradient=(*self.gradient, (number, tokens)))

    def stepped(self):
        weights = zlib.crc32(repr(self).encode())
        return Model(weights, (), self.steps + 1) if self.gradient else self


class Ranks:
    """So many adapters fit on the device and in host memory. The rest are in the storage tier."""

    def __init__(self, on_device, on_host, poisoned):
        self._room, self._poisoned = {"device": on_device, "host": on_host}, poisoned
        self.models, self._partial, self._tiers, self._moved = {}, Counter(), OrderedDict(), {}
        self.sampling, self.swaps = {}, 0

    def add(self, name, model):
        assert name not in self.models
        self.models[name] = model
        self.use(name)

    def delete(self, name):
        del self.models[name], self._tiers[name]
        self._moved.pop(name, None)
        self._partial.pop(name, None)

    def use(self, name, tier="device"):
        self.swaps += tier == "device" and self._tiers.get(name, tier) != tier
        self._tiers[name] = self._moved[name] = tier
        self._tiers.move_to_end(name)
        for upper, lower in (("device", "host"), ("host", "storage")):
            held = [each for each, its in self._tiers.items() if its == upper]
            for victim in held[: max(0, len(held) - self._room[upper])]:
                self._tiers[victim] = self._moved[victim] = lower
        return self.models[name]

    def news(self, **transfers):
        moved, self._moved = self._moved, {}
        return News(moved=moved, **transfers)

    def train(self, message):
        return [self._train(work, message.backward) for work in message.works]

    def step(self, name, settings):
        model = self.use(name)
        self.models[name] = model.stepped() if settings else model._replace(gradient=())
        return StepResult(grad_norm=self.models[name].weights, step=self.models[name].steps)

    def sample(self, message):
        for request_id in message.cancelled:
            del self.sampling[request_id]
        for work in message.new:
            self._check(work.seed)
            self.sampling[work.id] = [work, work.request.max_tokens]
        ended = {}
        for request_id, running in list(self.sampling.items()) if message.steps else ():
            weights = self.use(running[0].sampler).weights if running[0].sampler else 0
            running[1] -= message.steps
            if running[1] <= 0:
                del self.sampling[request_id]
                ended[request_id] = SampleResult(samples=[Sample(tokens=[weights], logprobs=[], stop_reason="stop")])
        return ended

    def _train(self, work, backward):
        number, name = array("i", work.columns.tokens[:4])[0], work.adapter
        self._check(number)
        model, step = self.use(name), None
        self._partial[name] = work.columns.size + (0 if work.first else self._partial[name])
        if backward and work.last:
            self.models[name] = model.with_pass(number, self._partial.pop(name))
            step = work.step and self.step(name, work.step)
        return Passed(loss=model.weights * work.columns.size, weight=1, logprobs=b"", step=step)

    def _check(self, number):
        if self._poisoned(number):
            raise Crash
