"""Writes a chat template that gives the text of one of the other tools' named formats."""

import json
import re
from dataclasses import dataclass

_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_PLACES = {"{bos}": "bos_token", "{eos}": "eos_token"}
# A row of plain texts becomes a chat only beside a system message. So its instruction is also mapped to `system`,
# and the template begins by taking that out again. Other chats do not repeat their system message, and pass unchanged.
_REPEATS = """{% set task = messages[0].content if messages[0].role == "system" and messages[1:] else "" %}
{% if task is string and task|trim and messages[1].content is string and task|trim in messages[1].content %}
"""
OF_PAIRS = _REPEATS + "{% set messages = messages[1:] %}\n{% endif %}\n"
# That mapping would hide a system column of the rows' own.
UNSEEN_SYSTEM = "it reads a system column if there is one, and the rows are not at hand. Save them as a JSON file."
KEEP_THE_COLUMNS = (
    "data.chatTemplate: keep it with the columns. The first question is also mapped to system, since only that makes "
    "such a row a chat, and the template's first lines take it out again."
)


@dataclass(frozen=True)
class Format:
    """In each text {} stands for the message, and {bos} and {eos} for the tokenizer's tokens."""

    system: str
    user: str
    opening: str  # of an answer: the generation prompt
    assistant: str
    prefix: str = ""
    default_system: str = ""
    system_in_user: bool = False  # at the start of the first user's message
    trims: bool = False  # the white space around a turn
    trims_system: bool = False
    image: str = ""
    thinks: bool = False

    @property
    def trains_past_the_stop(self) -> bool:
        return self.assistant.endswith("\n")


CHATML = Format(
    "<|im_start|>system\n{}<|im_end|>\n",
    "<|im_start|>user\n{}<|im_end|>\n",
    "<|im_start|>assistant\n",
    "{}<|im_end|>\n",
)
LLAMA3 = Format(
    "<|start_header_id|>system<|end_header_id|>\n\n{}<|eot_id|>",
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "{}<|eot_id|>",
    "{bos}",
)
LLAMA4 = Format(
    "<|header_start|>system<|header_end|>\n\n{}<|eot|>",
    "<|header_start|>user<|header_end|>\n\n{}<|eot|>",
    "<|header_start|>assistant<|header_end|>\n\n",
    "{}<|eot|>",
    "{bos}",
)
GEMMA = Format(
    "{}\n\n",
    "<start_of_turn>user\n{}<end_of_turn>\n",
    "<start_of_turn>model\n",
    "{}<end_of_turn>\n",
    "{bos}",
    system_in_user=True,
)
PHI = Format("<|system|>\n{}<|end|>\n", "<|user|>\n{}<|end|>\n", "<|assistant|>\n", "{}<|end|>\n")
DEEPSEEK = Format("{}", "<\uff5cUser\uff5c>{}", "<\uff5cAssistant\uff5c>", "{}{eos}", "{bos}")
QWEN_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def of_instructions(between: str) -> str:
    """The instruction has come as `context`, with an empty line after it. The other tool puts `between` there."""
    return _REPEATS + (
        "{% set said = messages[1].content %}\n"
        '{% set given = "" if said in (task, task|trim) else said.removeprefix(task|trim ~ "\\n\\n") %}\n'
        f'{{% set asked = task ~ ({_literal(between)} ~ given if given else "") %}}\n'
        '{% set messages = [{"role": "user", "content": asked}] + messages[2:] %}\n'
        "{% endif %}\n"
    )


def _expression(text: str, message: str = "") -> str:
    places = _PLACES | {"{}": message}
    return " ~ ".join(places.get(each) or _literal(each) for each in re.split(r"(\{(?:bos|eos)?\})", text) if each)


def jinja(form: Format, thinking: bool = True, rates_last_turn: bool = False) -> str:
    """Tools and their results have no place in it, so preparation refuses rows that have them."""
    part = f'{_literal(form.image)} if part.type == "image" else ' * bool(form.image) + "part.text"
    part += "|trim" if form.trims and form.image else ""
    said = "text(message)|trim" if form.trims else "text(message)"
    system = _expression(form.system, "system|trim" if form.trims_system else "system")
    user, answer = _expression(form.user, said), said
    if form.system_in_user:
        user = _expression(form.user, f'({system} if system and loop.first else "") ~ {said}')
    if form.thinks:
        # LLaMA-Factory gives an answer without reasoning an empty one, which is trained on if thinking is on.
        empty = f'("" if "think>" in {said} else {_literal(_EMPTY_THOUGHT)})'
        answer = f"{empty} ~ {said}"
        if rates_last_turn:
            answer = f'({answer} if loop.last else {said}.split("</think>")[-1].lstrip("\\n"))'
    opening = form.opening + _EMPTY_THOUGHT * (form.thinks and not thinking)
    lines = [
        "{% macro text(message) %}{% if message.content is string %}{{ message.content }}{% else %}"
        f"{{% for part in message.content %}}{{{{ {part} }}}}{{% endfor %}}{{% endif %}}{{% endmacro %}}",
        '{% set has_system = messages[0].role == "system" %}',
        f"{{% set system = text(messages[0]) if has_system else {_literal(form.default_system)} %}}",
        f"{{{{ {_expression(form.prefix)} -}}}}" if form.prefix else "",
        "" if form.system_in_user else f'{{{{ {system} if system else "" -}}}}',
        "{% for message in messages[1 if has_system else 0:] %}",
        f'{{{{ {user} if message.role == "user" else "" -}}}}',
        f'{{{{ {_expression(form.opening + form.assistant, answer)} if message.role == "assistant" else "" -}}}}',
        "{% endfor %}",
        f'{{{{ {_literal(opening)} if add_generation_prompt else "" }}}}' if opening else "",
    ]
    return "".join(f"{line}\n" for line in lines if line)  # Jinja drops the last line break
