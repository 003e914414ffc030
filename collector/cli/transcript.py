"""Values as people read them: arrays in short, text in full, and chat messages by their roles."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from collector.cli.episode_json import as_json
from collector.cli.table import fit, number, wrapped
from collector.display import counted, format_size
from collector.trajectory import Array

LISTED_NUMBERS = 8  # a larger array is shown by its type and shape
_QUOTE = "| "  # starts each line of a user's text


def array_type(dtype: np.dtype[Any], shape: tuple[object, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]" if shape else str(dtype)


def short(value: Any) -> str | None:
    """A value that is no text, in a few words. None for text, lists and dicts."""
    if value is None:
        return "-"
    if isinstance(value, bytes):
        return f"bytes ({format_size(len(value))})"
    if isinstance(value, np.ndarray | np.generic):
        if value.size > LISTED_NUMBERS or value.ndim > 1:
            return array_type(value.dtype, value.shape)
        return _vector(value.tolist()) if value.ndim else number(value.item())
    return number(value) if isinstance(value, int | float) else None


def _vector(items: list[Any]) -> str:
    """Floats of a usual size get three decimals, so that they line up in a table."""
    is_usual = all(isinstance(x, float) for x in items) and 0.01 <= max([0, *map(abs, items)]) < 100
    return f"[{' '.join(f'{x: .3f}' if is_usual else number(x) for x in items)}]"


def array_text(array: Array, width: int) -> str:
    """As numpy prints it, which leaves out the middle of a large one."""
    return np.array2string(array, width - 2 * len(_QUOTE) - 2, precision=4, threshold=10_000)


def field_lines(
    name: str, value: Any, indent: str, width: int, before: Any = None
) -> Iterator[str]:
    """A named value. What it repeats of the step `before` is left out, and said to be."""
    label = f"{indent}{fit(name, width // 2)}:"
    if (text := short(value)) is not None:
        if len(label) + len(text) < width:
            yield f"{label} {text}"
            return
    elif isinstance(value, str):
        text = value
        if isinstance(before, str) and len(before) > width and value.startswith(before):
            text = value[len(before) :]
            yield f"{label} as before{', and then' * bool(text)}"
            yield from wrapped(text, f"{indent}  {_QUOTE}", width) if text else ()
            return
    elif messages := _messages(value):
        known = _messages(before)
        same = len(known) if as_json(known) == as_json(messages[: len(known)]) else 0
        yield f"{label} {counted(same, 'message')} as before" if same else label
        for message in messages[same:]:
            yield from _message_lines(message, indent + "  ", width)
        return
    else:
        text = _as_text(value)
    if len(text) < width and fit(line := f"{label} {text}", width) == line:
        yield line.rstrip()
    else:
        yield label
        yield from wrapped(text, f"{indent}  {_QUOTE}", width)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)


def _messages(value: Any) -> list[dict[str, Any]]:
    """Empty unless it is a chat message, or a list of them."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    are_chat = all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in items)
    return items if are_chat else []


def _message_lines(message: dict[str, Any], indent: str, width: int) -> Iterator[str]:
    """Its role, its content, and then whatever else it has, such as tool calls."""
    yield f"{indent}[{fit(message['role'], width // 2)}]"
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [content] * (content is not None)
    for part in parts:
        is_text = isinstance(part, dict) and part.keys() == {"type", "text"}
        yield from wrapped(_as_text(part["text"] if is_text else part), indent + _QUOTE, width)
    for key, value in message.items():
        if key not in ("role", "content") and value is not None:
            yield from field_lines(str(key), _as_text(value), indent, width)
