"""Random adapters, the weights that they stand for, and their exports."""

import re
import shlex
import shutil

import torch
from safetensors.torch import save_file

from pissa_serve.actors.adapters.export import Update, export_peft
from pissa_serve.actors.formats.projection import HEAD, select_projections
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.clients.schemas.lora import LoraSettings
from tests.actors.pissa.jobs import load_model, tensors_in
from tests.tiny_models import WITH_TOWERS, tiny_model, tiny_model_with_tower


def model_of(family, **config):
    return tiny_model_with_tower(family) if family in WITH_TOWERS else tiny_model(family, **config)


class RandomAdapter:
    """Of rank 3 unless told, which no tiny model has as its number of experts. `multiple=2` is PiSSA's shape."""

    def __init__(self, model, multiple=1, **settings):
        self.model, self.source = model, resolve_source(str(model))
        self.architecture = read_architecture(self.source.config, self.source.shapes)
        self.settings = LoraSettings(**({"rank": 3, "alpha": 4.5} | settings))
        generator, by_owner, self.factors = torch.Generator().manual_seed(0), {}, {}
        for p in select_projections(self.architecture.projections, self.settings):
            rank = multiple * p.rank_under(self.settings)
            shapes = (rank, p.in_features), (p.out_features, rank)
            self.factors[p] = tuple(
                by_owner.setdefault((owner, side), 0.2 * torch.randn(shape, generator=generator))
                for side, owner, shape in zip("AB", p.factor_owners(self.settings), shapes, strict=True)
            )
        self.update = Update(self.factors.__getitem__, self.settings, self.source.record("0" * 64), multiple, step=7)

    @property
    def changes(self):
        """ΔW by the projection's name."""
        return {p.name: self.settings.scale * b @ a for p, (a, b) in self.factors.items()}

    def export(self, folder, engine, **options):
        export_peft(self.update, self.source, self.architecture, str(folder), engine=engine, **options)
        return folder

    def trained_tensors(self):
        """The checkpoint's tensors with ΔW added. The head is left as it is, since it may be the embeddings."""
        tensors, changes = {name: tensor.clone() for name, tensor in tensors_in(self.model).items()}, self.changes
        for p in self.factors:
            if p.name != HEAD:
                region = p.stored.region(range(p.out_features), range(p.in_features))
                tensors[p.stored.tensor][region] += changes[p.name].T if p.stored.transposed else changes[p.name]
        return tensors

    def trained_model(self, scratch):
        """As transformers builds it, with a head of its own."""
        folder = shutil.copytree(self.model, scratch / "trained")
        save_file(self.trained_tensors(), folder / "model.safetensors")
        model = load_model(folder)
        if HEAD in self.changes:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() + self.changes[HEAD])
        return model


def command_in(folder, program, model="MODEL"):
    """The words of the README's command for this program, if it gives one."""
    found = re.search(rf"^{program} .*", (folder / "README.md").read_text(), re.MULTILINE)
    words = shlex.split(found[0]) if found else []
    return [re.sub(r"^MODEL(\.gguf)?$", str(model), word).replace("THIS_FOLDER", str(folder)) for word in words]
