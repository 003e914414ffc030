"""Asynchronous GRPO around one collector: rollout workers, a judge and a trainer."""
