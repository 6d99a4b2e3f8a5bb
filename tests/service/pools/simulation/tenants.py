"""What a tenant can send to a simulated pool, and what it must get back."""

from pissa_serve.clients.errors import InvalidRequestError, PissaError
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import Loss, StepRequest
from pissa_serve.service.records.payloads import Frozen, Nothing, Pass, Sampling, Source
from tests.service.pools.simulation.log import AdapterRecord, columns
from tests.service.pools.simulation.ranks import Model


def location(save):
    return f"checkpoint-{save.number}"


class Tenant:
    """Each call gives the request's row."""

    def __init__(self, world, name, hint_arrives=lambda: True):
        self.world, self.name, self._hint_arrives = world, name, hint_arrives

    def create(self, save=None):
        """Gives the adapter's id."""
        adapter = f"adapter-{len(self.world.log.adapters)}"
        self.world.log.adapters[adapter] = AdapterRecord(self.name)
        self._send(adapter, "create", lambda _: Source(location=save and location(save)))
        return adapter

    def run(self, adapter, kind="forward_backward", lengths=(32,), strict=False, poison=False):
        step = StepRequest(learning_rate=1, strict=strict) if kind == "train_step" else None
        return self._send(
            adapter, kind, lambda n: Pass.of(columns(n, lengths), Loss(), step=step), sum(lengths), poison
        )

    def step(self, adapter, strict=False):
        return self._send(adapter, "optim_step", lambda _: StepRequest(learning_rate=1, strict=strict))

    def save(self, adapter, format="training", poison=False, name=None):
        return self._send(adapter, "save", lambda _: SaveRequest(format=format, name=name), poison=poison)

    def load(self, adapter, save):
        return self._send(adapter, "load", lambda _: Source(location=location(save)))

    def delete(self, adapter):
        self.world.log.adapters[adapter].deleting = True
        return self._send(adapter, "delete", lambda _: Nothing())

    def sample(self, save=None, tokens=8, samples=1, poison=False):
        """A save that has not ended stands for in-flight weights."""
        frozen = save and Frozen(id=location(save), location=location(save), dtype="float32", expert_dtype=None)
        if save and save.status == "queued":
            frozen = frozen.model_copy(update={"save": save.logged.id})
        request = SampleRequest(prompt=[1], max_tokens=tokens, num_samples=samples)
        return self._send("", "sample", lambda n: Sampling(request=request, seed=n, frozen=frozen), tokens, poison)

    def cancel(self, row):
        self.world.log.cancel(row)
        self._hint(row)

    def _send(self, adapter, kind, payload, tokens=0, poison=False):
        row = self.world.log.accept(self.name, adapter, kind, payload, tokens, poison)
        self._hint(row)
        return row

    def _hint(self, row):
        if self._hint_arrives():
            self.world.tell(row)


def check_as_if_alone(world, rows):
    """One adapter's results are those of running its successful requests once each, in order, with nothing else."""
    model, passes, incomplete = Model(), 0, False
    for row in rows:
        kind, result = row.logged.kind, row.result
        step = row.payload if kind == "optim_step" else getattr(row.payload, "step", None)
        if isinstance(result, InvalidRequestError):
            assert step.strict and incomplete
            model, passes, incomplete = model._replace(gradient=()), 0, False
        if isinstance(result, PissaError):
            incomplete |= kind == "forward_backward"
            continue
        if kind in ("create", "load"):
            model = world.store[row.payload.location] if row.payload.location else Model()
            passes, incomplete = int(bool(model.gradient)), False
        if kind == "save":
            assert result == model == world.store[location(row)]
        if isinstance(row.payload, Pass):
            assert result.loss == model.weights * row.logged.tokens
        if kind in ("forward_backward", "train_step"):
            model, passes = model.with_pass(row.number, row.logged.tokens), passes + 1
        if step:
            assert not (step.strict and incomplete)
            model = model.stepped()
            assert (result.grad_norm, result.step, result.passes) == (model.weights, model.steps, passes)
            passes, incomplete = 0, False
