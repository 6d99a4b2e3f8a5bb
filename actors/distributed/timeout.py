"""How long a collective waits for the other ranks."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def collective_timeout(group: dist.ProcessGroup | None = None) -> timedelta:
    """A group's timeout, by default the world's. New groups do not inherit it, and torch has no public getter."""
    asked: Any = group or dist.group.WORLD
    timeout: timedelta = asked._get_backend(asked._device_types[0]).options._timeout
    return timeout
