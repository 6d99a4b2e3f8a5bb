"""`pissa plan`. It joins the command line through an entry point, so it imports nothing heavy until it runs."""

from typing import Annotated, Any

import typer

from pissa_serve.clients.cli.init import SHARING_HELP
from pissa_serve.clients.cli.sides import JsonOption, require_server_extra


def _in_panel(panel: str) -> Any:
    return lambda text, *names: typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


_machine, _work = map(_in_panel, ("Machine", "Work"))


def plan(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub id, a folder or an s3:// prefix. Only config.json is read.")],
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: config.json's.")] = None,
    gpus: Annotated[int | None, _machine("Default: this machine's. With 0, its CPUs.")] = None,
    gpu_gib: Annotated[float | None, _machine("Each GPU's memory in GiB. Default: this machine's.")] = None,
    rank: Annotated[int | None, _work("Each adapter's rank. Default: 16.", "--rank", "-r")] = None,
    expert_rank: Annotated[int | None, _work("The rank for routed experts. Default: the rank.")] = None,
    expert_sharing: Annotated[str | None, _work(SHARING_HELP)] = None,
    exclude_targets: Annotated[list[str] | None, _work("Projections or modules to leave out, such as experts.")] = None,
    init: Annotated[str | None, _work("pissa (the default), lora or orthonormal.")] = None,
    tenants: Annotated[int | None, _work("How many adapters must stay on the device. Default: 1.")] = None,
    sequence_tokens: Annotated[int | None, _work("The longest sequence. Default: 2048, or the model's limit.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether a model and its adapters fit, how to lay them out, and what to run."""
    require_server_extra("pissa plan")
    from pissa_serve.clients.cli.recipe import as_fields
    from pissa_serve.clients.schemas.problems import validated
    from pissa_serve.service.commands.plan.answer import answer
    from pissa_serve.service.commands.plan.display import show_plan
    from pissa_serve.service.commands.plan.question import Question

    given = {name: value for name, value in context.params.items() if value not in (None, ()) and name != "as_json"}
    planned = answer(validated(Question, as_fields(given)))
    if as_json:
        print(planned.model_dump_json(indent=2))
    else:
        show_plan(planned)
