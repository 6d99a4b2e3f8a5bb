"""A checkpoint folder as the safetensors library reads it."""

import json

from safetensors.torch import load_file

from pissa_serve.actors.models.families import read_architecture


class Checkpoint:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}

    @property
    def shapes(self):
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    @property
    def architecture(self):
        return read_architecture(self.config, self.shapes)

    def read(self, name, region=()):
        return self.tensors[name][region].clone()
