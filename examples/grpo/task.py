"""The task: a question about two digits, which one of three tools can answer."""

import random
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]

DIGITS = ["0", "1", "2", "3", "4"]
TOOLS: dict[str, Callable[[int, int], int]] = {
    "max": max,
    "min": min,
    "gap": lambda a, b: abs(a - b),
}
QUESTIONS = {  # by the tool that answers them
    "max": "which is larger , {} or {} ?",
    "min": "which is smaller , {} or {} ?",
    "gap": "how far is {} from {} ?",
}
REPLIES = [*TOOLS, *DIGITS]  # the assistant says one word a turn: a tool to call, or its answer
VOCABULARY = ["<pad>", "user", "tool", "larger", "smaller", "far", *DIGITS]


def new_problem() -> dict[str, Any]:
    tool = random.choice(list(TOOLS))
    numbers = random.choices(range(len(DIGITS)), k=2)
    return {"question": QUESTIONS[tool].format(*numbers), "tool": tool, "numbers": numbers}


def tokenize(message: Message) -> list[int]:
    words = [message["role"], *message["content"].split()]
    return [VOCABULARY.index(word) for word in words if word in VOCABULARY]


def score(problem: dict[str, Any], chat: list[Message]) -> float:
    """Half for calling the right tool, and half for the right answer."""
    called = [call["name"] for message in chat for call in message.get("tool_calls", [])]
    answer = str(TOOLS[problem["tool"]](*problem["numbers"]))
    is_right = chat[-1:] == [{"role": "assistant", "content": answer}]
    return 0.5 * (called == [problem["tool"]]) + 0.5 * is_right
