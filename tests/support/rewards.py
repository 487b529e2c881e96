"""Reward functions, as users write them for TRL. A worker runs this file by itself."""

import asyncio
import json
import os
import random
import time


def vowels(completions, **kwargs):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(letter in "aeiou" for letter in text) / max(1, len(text)) for text in texts]


def token_sum(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def noted(prompts, completion_ids, trainer_state, **kwargs):
    """Every other row's answers all get the same, and some get None."""
    rewards = [None if ids[0] % 5 == 0 else sum(ids) % 7 * (len(prompts[0]) % 2) for ids in completion_ids]
    if trainer_state.max_steps > 1:  # and not the trial call
        with open(os.environ["NOTED"], "a") as file:
            line = {"step": trainer_state.global_step, "prompt": prompts[0], "ids": completion_ids, "rewards": rewards}
            print(json.dumps(line), file=file)
    return rewards


def by_place(completions, **kwargs):
    """For the null GPU, whose answers are all the same."""
    return list(range(len(completions)))


def constant(completions, **kwargs):
    return [0.1] * len(completions)


def solved_at_step_two(completions, trainer_state, **kwargs):
    return [1.0 if trainer_state.global_step else number % 2 for number in range(len(completions))]


def noisy(completions, **kwargs):
    return [random.random() for _ in completions]


def breaks_at_step_three(completions, trainer_state, **kwargs):
    return [number / (2 - trainer_state.global_step) for number in range(len(completions))]


async def talkative(prompts, completions, topic, log_metric, log_extra):
    await asyncio.sleep(0)
    print("{}")
    log_metric("topicLength", len(topic[0] or ""))
    log_extra(
        "shape", [f"{prompt[-1]['role']}/{each[0]['role']}" for prompt, each in zip(prompts, completions, strict=True)]
    )
    return vowels(completions)


def not_a_number(completions, **kwargs):
    return [float("nan")] * len(completions)


def text(completions, **kwargs):
    return ["1"] * len(completions)


def one_number(completions, **kwargs):
    return 1.0


def too_few(completions, **kwargs):
    return [1.0]


def hangs(completions, **kwargs):
    time.sleep(60)


def exits(completions, **kwargs):
    os._exit(3)


def needs_a_column(completions, solution, **kwargs):
    return [1.0] * len(completions)
