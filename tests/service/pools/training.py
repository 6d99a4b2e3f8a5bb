"""Short ways to train through the SDK and to look at the result."""

import tempfile

from tests.actors.training.pool import ADAM, read_state


def train(adapter, data):
    passed, stepped = adapter.forward_backward(data), adapter.optim_step(**dict(ADAM))
    return passed.result(), stepped.result()


def state(adapter):
    """For a server whose store is a folder."""
    return read_state(adapter.save().result().location)


def downloaded_state(client, checkpoint):
    with tempfile.TemporaryDirectory() as folder:
        return read_state(client.download_checkpoint(checkpoint, folder))
