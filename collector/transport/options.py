"""The base of every model of options: what follows the `?` in a sink or a URL.

To add an option, add a field to the model of whatever takes it. The field `roll_bytes` is the
option `roll-bytes`. Its `description` completes the sentence "the option roll-bytes is ...".
"""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from collector.display import parse_size, quoted
from collector.errors import UsageError


def not_bool(value: Any) -> Any:
    """pydantic would read `true` as the number 1."""
    if isinstance(value, bool):
        raise ValueError("it needs a number")
    return value


def _bytes(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else not_bool(value)


ByteCount = Annotated[int, BeforeValidator(_bytes)]  # 4096, 500MB or 8GiB


def first_fault(error: ValidationError) -> tuple[str, str, str]:
    """The name at fault, pydantic's code for the fault, and the reason in one line.

    pydantic's own text is never shown as it is, because it repeats the value: perhaps a secret.
    """
    fault = error.errors(include_input=False)[0]
    reason = re.sub("^(Input|Value|String) should", "it should", fault["msg"])
    reason = reason.removeprefix("Value error, ").replace(" after validation", "")
    return str(fault["loc"][0]), fault["type"], reason


class Options(BaseModel):
    """Checked options. An unknown or invalid one is a one-line `UsageError` that names it.

    Someone may put a secret where its file belongs. So `repr` shows no value, and a message
    repeats a value only if its field has a `description` or is a `ByteCount`.
    """

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def parse(cls, owner: object, given: Mapping[str, str]) -> Self:
        """`owner` is the address or sink that a message names, so it must be safe to show."""
        known = cls.names()
        for name in given:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
                raise UsageError(f"{owner} has the unknown option {quoted(name)}: {hint}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise UsageError(f"{owner}: {cls._explain(error, given)}") from None

    @classmethod
    def _explain(cls, error: ValidationError, given: Mapping[str, str]) -> str:
        name, code, reason = first_fault(error)
        field = next(field for field in cls.model_fields.values() if field.alias == name)
        if code == "bool_parsing":
            return f"the option {name} is true or false"
        if field.description and code != "value_error":
            return f"the option {name} is {field.description}, and not {quoted(given[name])}"
        if code == "greater_than":
            return f"the option {name} must be above {reason.rpartition(' ')[2]}"
        return f"the option {name}: {reason}"

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return []
