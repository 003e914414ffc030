"""Makes the API page show each signature as a caller sees it."""

from importlib import import_module
from typing import Any

import griffe

from collector.limits import MIB


class CallersSignatures(griffe.Extension):
    """Shows a default's value in place of its constant's name, and hides private parameters."""

    def on_function(self, *, func: griffe.Function, **others: Any) -> None:
        for parameter in list(func.parameters):
            if parameter.name.startswith("_"):
                del func.parameters[parameter.name]
            elif isinstance(parameter.default, griffe.ExprName):
                module = import_module(func.module.path)
                value = getattr(module, parameter.default.name, None)
                if isinstance(value, int | float | str | tuple):
                    parameter.default = _written(value)


def _written(value: object) -> str:
    if isinstance(value, int) and value and value % MIB == 0:
        return f"{value // MIB} * MIB"
    return repr(value)
