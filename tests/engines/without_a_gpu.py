"""Lets an engine be imported without its compiled kernels and its packages for images, sound and grammars."""

import importlib.abc
import importlib.machinery
import sys
import types

from transformers.utils import is_torchvision_available


class _HasEverything(type):
    def __getattr__(cls, name):
        return _placeholder(name)


class _Placeholder(metaclass=_HasEverything):
    def __init__(self, *_, **__):
        pass

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


def _placeholder(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _HasEverything(name, (_Placeholder,), {})


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = _placeholder


def stand_in_for(*packages):
    """Their names can be imported, and compute nothing."""
    is_torchvision_available()  # transformers keeps this answer, which must be the true one
    sys.meta_path.append(_Absent(packages))
