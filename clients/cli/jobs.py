"""`pissa jobs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from pissa_serve.clients.cli.sides import JsonOption, ServerOption, connect

if TYPE_CHECKING:
    from pissa_serve.clients.sdk.flows import Blocking
    from pissa_serve.clients.sdk.init_job import InitJob

app = typer.Typer(help="Follow a server's init jobs.", no_args_is_help=True)
JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]


@app.command("list")
def list_jobs(
    status: Annotated[str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    limit: Annotated[int, typer.Option(help="How many to show.")] = 50,
    after: Annotated[str | None, typer.Option(help="Continue a listing, as its last line says.")] = None,
    server: ServerOption = None,
    as_json: JsonOption = False,
) -> None:
    """List jobs, newest first."""
    from pissa_serve.clients.cli.display import job_state, show_table

    with connect(server) as client:
        page = client.list_init_jobs(status=cast(Any, status), limit=limit, after=after)
    if as_json:
        print(page.model_dump_json(indent=2))
        return
    rows = [(job.id, job_state(job), job.tenant, job.created, job.rank, job.model) for job in page.jobs]
    show_table([("JOB", "STATUS", "TENANT", "CREATED", "RANK", "MODEL"), *rows])
    if page.next:
        print(f"More with --after {page.next}")


@app.command()
def status(job_id: JobArgument, server: ServerOption = None, as_json: JsonOption = False) -> None:
    """Show a job."""
    from pissa_serve.clients.cli.display import show_job

    with connect(server) as client:
        show_job(client.init_job(job_id).info(), as_json)


@app.command()
def wait(
    job_id: JobArgument,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    server: ServerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Wait for a job, and fail unless it succeeds. Ctrl-C leaves it running."""
    with connect(server) as client:
        follow(client.init_job(job_id), as_json, timeout)


def follow(job: "InitJob[Blocking]", as_json: bool, timeout: float | None = None) -> None:
    from pissa_serve.clients.cli.display import progress_bar, show_summary

    with progress_bar() as advance:
        done = job.wait(timeout, on_update=lambda info: None if info.finished else advance(info.progress))
    show_summary(job.manifest(), done.output, as_json)


@app.command()
def logs(job_id: JobArgument, server: ServerOption = None) -> None:
    """Print a job's log."""
    with connect(server) as client:
        print(client.init_job(job_id).logs(), end="")


@app.command()
def cancel(job_id: JobArgument, server: ServerOption = None) -> None:
    """Cancel a job."""
    with connect(server) as client:
        job = client.init_job(job_id).cancel()
    print(f"Job {job.id}: {'stopping' if job.status == 'running' else job.status}.")


@app.command()
def delete(job_id: JobArgument, server: ServerOption = None) -> None:
    """Delete a finished job, and its files if they are in the server's store and no other job shares them."""
    with connect(server) as client:
        print(f"Job {client.init_job(job_id).delete().id}: deleted.")


@app.command()
def download(
    job_id: JobArgument,
    folder: Annotated[Path, typer.Argument(help="Where to put the artifact.")],
    server: ServerOption = None,
) -> None:
    """Copy a job's artifact to this machine, checking every hash."""
    with connect(server) as client:
        print(f"Downloaded to {client.init_job(job_id).download(folder)}")
