"""A Ray Job runs `python -m pissa_serve.service.commands.driver ATTEMPT_ID`. What it prints is the log."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from pissa_serve.actors.launch.init_job import run_job
from pissa_serve.actors.pissa.claim import STALE_SECONDS, check_unclaimed
from pissa_serve.actors.pissa.plan import InitPlan
from pissa_serve.clients.errors import ConflictError, PissaError
from pissa_serve.clients.schemas.init import Progress
from pissa_serve.clients.schemas.lora import left_out_notice
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.hosting.embedded_ray import embedded_ray
from pissa_serve.service.jobs.mailbox import Mailbox, Outcome
from pissa_serve.service.jobs.planner import plan_on_cluster

LOG_EVERY_SECONDS = 10


def log(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime()), redact(text), flush=True)


class Reporter:
    """Passes all progress on, and logs some of it."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._stage, self._logged = mailbox, "", 0.0

    def __call__(self, progress: Progress) -> None:
        self._mailbox.progress.put(progress)
        if progress.stage != self._stage or time.monotonic() - self._logged > LOG_EVERY_SECONDS:
            self._stage, self._logged = progress.stage, time.monotonic()
            log(progress.stage.capitalize() + (f": {progress.done:,} of {progress.total:,}" if progress.total else ""))


def outwait_claim(plan: InitPlan, cancelled: Callable[[], bool]) -> None:
    """An attempt that died with its machine or container seems to hold the destination for a while longer."""
    deadline = time.monotonic() + STALE_SECONDS
    while time.monotonic() < deadline and not cancelled():
        with suppress(ConflictError):
            check_unclaimed(plan.open_output())
            return
        time.sleep(1)


def produce(mailbox: Mailbox, cancelled: Callable[[], bool]) -> Outcome:
    if (request := mailbox.request.get()) is None:
        raise PissaError("The server left no request for this job.")
    plan = plan_on_cluster(request)
    log(f"{request.model} at rank {request.rank}, {plan.layout}")
    if plan.left_out:
        log(left_out_notice(plan.left_out, request.rank))
    outwait_claim(plan, cancelled)
    manifest = run_job(plan, on_progress=Reporter(mailbox), cancelled=cancelled)
    log(f"{len(manifest.matrices)} matrices are published at {request.output}")
    return Outcome(files={name: record.size for name, record in manifest.files.items()}, created=manifest.created)


def main(attempt_id: str) -> int:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # how Ray stops a job; SIGKILL follows in seconds
    with embedded_ray():
        mailbox = Mailbox(attempt_id)
        try:
            outcome = produce(mailbox, stop.is_set)
        except PissaError as error:
            log("\n".join([str(error), *getattr(error, "__notes__", ())]))
            outcome = Outcome(error=Problem.of(error))
        except Exception as error:
            log(traceback.format_exc())
            outcome = Outcome(error=Problem.of(PissaError(f"The job failed: {type(error).__name__}: {error}")))
        mailbox.outcome.put(outcome)
    return int(outcome.error is not None)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
