"""Samples from a pool's base, or from an adapter as it was at one moment."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pissa_serve.clients.errors import NotFoundError
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.sampling import InFlight, SampleResult, SamplingRequest
from pissa_serve.clients.sdk.exchange import given, segment, send
from pissa_serve.clients.sdk.flows import Connected, Flow, Transport, operation
from pissa_serve.clients.sdk.future import Future, submit


class Sampler(Connected[Transport]):
    def __init__(
        self,
        transport: Transport,
        model: str,
        checkpoint: str | None,
        *,
        temporary: bool = False,
        in_flight: InFlight | None = None,
    ) -> None:
        super().__init__(transport)
        self.model, self.checkpoint, self._temporary = model, checkpoint, temporary
        self._in_flight = in_flight

    def __repr__(self) -> str:
        return f"Sampler({self.model!r}, {self.checkpoint!r})"

    @operation
    def sample(self, /, prompt: Sequence[int], **settings: Any) -> Flow[Future[Transport, SampleResult]]:
        """Continue a prompt of token ids. `settings` are the other fields of SampleRequest."""
        fields = given(
            model=self.model, checkpoint=self.checkpoint, in_flight=self._in_flight, prompt=prompt, **settings
        )
        return submit(self._transport, "POST", "/v1/samples", validated(SamplingRequest, fields), SampleResult)

    @operation
    def close(self) -> Flow[None]:
        """Delete the weights that `adapter.sampler()` saved, which otherwise expire. Collect its results first."""
        if self._temporary and self.checkpoint:
            with suppress(NotFoundError):
                yield from send(self._transport, "DELETE", f"/v1/checkpoints/{segment(self.checkpoint)}", patient=True)
