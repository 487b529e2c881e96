"""Rows that repeat themselves as real fine-tuning data does, made from SQuAD's."""

from pathlib import Path

from benchmarks.common import read_rows
from benchmarks.squad_rows import squad_pairs, squad_prompt
from trainmaster.api.base import Json

_TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>\n"
_END = "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
PLAIN_TEMPLATE = "{% for m in messages %}" + _TURN % "{{ m.content }}" + _END
# As Qwen3's, it shows the reasoning of the last turn only.
_LAST_REASONING = "{{ '<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content }}"
REWRITING_TEMPLATE = "{% for m in messages %}" + _TURN % f"{_LAST_REASONING}{{{{ m.content }}}}" + _END


def _turn(role: str, text: str, **more: str) -> Json:
    return {"role": role, "content": text} | more


def rows_of(name: str, squad: Path, tokenizer: object) -> list[Json]:
    rows = read_rows(squad)[:400]
    if name == "dpo":
        return squad_pairs(rows)
    if name == "system":
        text = tokenizer.decode(tokenizer(" ".join(row["context"] for row in rows[:9])).input_ids[:500])
        asked = [([_turn("system", text), _turn("user", row["question"])], row["answers"]["text"][0]) for row in rows]
        return [{"prompt": prompt, "completion": [_turn("assistant", answer)]} for prompt, answer in asked]
    if name == "reasoning":
        return [{"messages": _reasoning_chat(rows[start : start + 4])} for start in range(0, len(rows) - 3, 4)]
    return [{"prompt": squad_prompt(row), "completion": f" {row['answers']['text'][0]}"} for row in rows]


def _reasoning_chat(rows: list[Json]) -> list[Json]:
    """Each question comes with 300 characters around its answer, and the reasoning quotes 120 of them."""
    chat = []
    for row in rows:
        at = row["answers"].get("answer_start", [0])[0]
        passage, quoted = (row["context"][max(0, at - size) : at + size] for size in (150, 60))
        chat += [_turn("user", f"{passage} {row['question']}")]
        chat += [_turn("assistant", row["answers"]["text"][0], reasoning_content=f"It says: {quoted}")]
    return chat
