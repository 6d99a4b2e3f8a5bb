"""What the test ranks' fork server imports once."""

import peft  # noqa: F401
import pytest  # noqa: F401

import pissa_serve.actors.training.trainer  # noqa: F401
