"""A worker for the tests of RankGroup."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from pissa_serve.actors.distributed.pulse import excused
from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.distributed.rank_reports import report_progress
from pissa_serve.clients.errors import ModelError, StorageError


class Method(RankCall):
    """Names one of the worker's methods."""

    def __init__(self, name, *arguments):
        self.name, self.arguments = name, arguments


class Worker:
    def __init__(self, offset=0):
        if offset < 0:
            raise ModelError("a negative offset")
        self.rank, self.offset = dist.get_rank(), offset

    def handle(self, call):
        return getattr(self, call.name)(*call.arguments)

    def total(self, device="cpu"):
        value = torch.tensor([self.rank + self.offset], device=device)
        dist.all_reduce(value)
        return self.rank, value.item()

    def describe(self):
        from huggingface_hub import constants

        listeners = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return {
            "pid": os.getpid(),
            "parent": psutil.Process().parent().cmdline()[0],
            "title": psutil.Process().cmdline()[0],
            "draw": torch.rand(4).tolist(),
            "threads": torch.get_num_threads(),
            "listeners": listeners,
            "home": Path.home(),
            "hub": (constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH),
            "aws": Path("~/.aws").expanduser().resolve(),
        }

    def count(self, gate):
        report_progress("first")
        while not Path(gate).exists():
            time.sleep(0.02)
        report_progress("last")

    def outwork(self, seconds):
        if self.rank == 1:
            with excused():
                time.sleep(seconds)
        dist.barrier()

    def refuse(self):
        raise ModelError("refused by all")

    def store(self):
        if self.rank == 1:
            raise StorageError("the disk is full")

    def fail(self, how):
        if self.rank == 1:
            if how == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "hang":
                time.sleep(600)
            raise ModelError("a bad tensor") if how == "refuse" else torch.linalg.LinAlgError("no convergence")
        if how != "hang":
            dist.barrier()
