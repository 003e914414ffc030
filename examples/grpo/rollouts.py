"""Rollout workers: each samples a group of chats for one problem, and then takes the next problem.

They record no reward, and never wait for the trainer. On SIGTERM they finish the groups in hand.
"""

import argparse
import asyncio
import random
import signal
import uuid
from pathlib import Path
from typing import Any

import torch

import collector
from examples.grpo.policy import Policy, load
from examples.grpo.task import REPLIES, TOOLS, Message, new_problem, tokenize

WORKERS, GROUP_SIZE, MAX_TURNS = 4, 8, 3


class Sampler:
    """Stands in for an inference server, which takes its weights from the latest checkpoint."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint, self.policy, self.version = checkpoint, Policy(), -1

    def reload(self) -> None:
        if saved := load(self.checkpoint):
            self.policy.load_state_dict(saved["model"])
            self.version = saved["version"]

    async def sample(self, tokens: list[int]) -> tuple[int, float]:
        """A reply, and its log-probability."""
        await asyncio.sleep(random.uniform(0.01, 0.05))
        log_probs = self.policy(torch.tensor(tokens)).detach()
        reply = int(log_probs.exp().multinomial(1))
        return reply, float(log_probs[reply])


async def call_tool(name: str, arguments: list[int]) -> Message:
    await asyncio.sleep(random.uniform(0, 0.02))
    return {"role": "tool", "content": str(TOOLS[name](*arguments))}


async def chat(
    client: collector.AsyncClient, sampler: Sampler, problem: dict[str, Any], group_id: str
) -> None:
    """One episode. A step is one turn: the message that the assistant got, and what it said."""
    message = {"role": "user", "content": problem["question"]}
    async with client.episode(
        group_id=group_id, group_size=GROUP_SIZE, metadata=problem
    ) as episode:
        for _ in range(MAX_TURNS):
            tokens = tokenize(message)
            reply, log_prob = await sampler.sample(tokens)
            word = REPLIES[reply]
            call = {"name": word, "arguments": problem["numbers"]}
            said = {"tool_calls": [call]} if word in TOOLS else {"content": word}
            episode.policy_version = sampler.version  # which may change in mid-chat
            await episode.step(
                messages=[message, {"role": "assistant", **said}],
                tokens=tokens,
                reply=reply,
                log_prob=log_prob,
            )
            if word not in TOOLS:
                break
            message = await call_tool(word, problem["numbers"])


async def work(client: collector.AsyncClient, sampler: Sampler, stop: asyncio.Event) -> None:
    while not stop.is_set():
        sampler.reload()
        if sampler.version < 0:  # the trainer has not started yet
            await asyncio.sleep(0.1)
            continue
        problem, group_id = new_problem(), uuid.uuid4().hex
        await asyncio.gather(*(chat(client, sampler, problem, group_id) for _ in range(GROUP_SIZE)))


async def run(url: str | None, checkpoint: Path) -> None:
    sampler, stop = Sampler(checkpoint), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with collector.AsyncClient(url, actor_id="rollouts") as client:
        await asyncio.gather(*(work(client, sampler, stop) for _ in range(WORKERS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the file that the trainer saves")
    parser.add_argument("--url", help="the collector's address; by default COLLECTOR_URL")
    args = parser.parse_args()
    asyncio.run(run(args.url, args.checkpoint))


if __name__ == "__main__":
    main()
