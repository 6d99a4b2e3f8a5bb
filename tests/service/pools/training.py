"""Short ways to train through the SDK and to look at the result."""

from tests.actors.training.pool import ADAM, read_state


def train(adapter, data):
    passed, stepped = adapter.forward_backward(data), adapter.optim_step(**dict(ADAM))
    return passed.result(), stepped.result()


def state(adapter):
    """For a server whose store is a folder."""
    return read_state(adapter.save().result().location)
