"""Every chat template in TRL's wheel, on each shape of conversation, against transformers' own rendering."""

import contextlib
import itertools
import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.chats import (
    SHAPES,
    TEMPLATES,
    chat_tokenizer,
    real_tokenizer,
    row_of,
    said,
    sequences_of,
    turns_of,
    user,
)
from trainmaster.api.reasons import Failure
from trainmaster_trainer.data.chats import turns

NAMES = sorted(file.stem for file in TEMPLATES.glob("*.jinja") if not file.stem.endswith("_training"))
KEYS = ("reasoning_content", "thinking", "reasoning")


def words(value, kinds="Ask|Reply|Rule|Muse|Found"):
    return set(re.findall(rf"(?:{kinds})\d", json.dumps(value))) | set(
        re.findall(r"city\W+(Oslo|Lima)", json.dumps(value))
    )


def spellings(messages):
    """The ways in which a user might hand this chat to `apply_chat_template`."""
    return {json.dumps(spelt): (key, spelt) for key, spelt in _spellings(messages)}.values()


def _spellings(messages):
    for parts, key, as_text, null in itertools.product((False, True), (None, *KEYS), (False, True), (False, True)):
        copies = json.loads(json.dumps(messages))
        for each in copies:
            thought = "".join(each.pop(name, "") for name in KEYS)
            if key and (inline := re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", each["content"])):
                thought, each["content"] = inline.groups()
            if thought:
                each |= {key: thought} if key else {"content": f"<think>\n{thought}\n</think>\n\n{each['content']}"}
            for call in each.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            each["content"] = [{"type": "text", "text": each["content"]}] if parts else each["content"]
            each["content"] = None if null and "tool_calls" in each else each["content"]
        yield key, copies


def rendered(tokenizer, messages, tools, prompt=False, **options):
    with contextlib.suppress(Exception):
        return tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **options
        )
    return ""


def answers(messages):
    return [number for number, each in enumerate(messages) if each["role"] == "assistant"]


def shows_everything(tokenizer, messages, tools):
    is_keyed = any(key in each for each in messages for key in KEYS)
    for key, spelt in spellings(messages):
        texts = [
            rendered(tokenizer, spelt[:number], tools, True) + "|" + rendered(tokenizer, spelt[: number + 1], tools)
            for number in answers(messages)
        ]
        needed = [
            words(messages[:number], "Ask|Rule|Found")
            | words(messages[number])
            | ({"The weather."} if tools else set())
            for number in answers(messages)
        ]
        if (key or not is_keyed) and all(word in text for text, own in zip(texts, needed, strict=True) for word in own):
            return True
    return False


def why_the_twin_differs(name, messages, tools, ours, stops):
    """None if there is no twin, or it marks the same text."""
    if not (twin := TEMPLATES / f"{name}_training.jinja").exists():
        return None
    try:
        options = {"chat_template": twin.read_text(), "bos_token": "<s>", "eos_token": "</s>"}
        (text,), (spans,) = render_jinja_template([messages], tools, return_assistant_tokens_mask=True, **options)
    except Exception:
        return "the twin cannot take this spelling of the chat"
    asked = max(text.rfind(word) for word in words(messages, "Ask|Found") - {"Oslo", "Lima"})
    (prompt, written), spans = ours[-1], [span for span in spans if asked < span[0] < span[1]]
    marked = "".join(text[slice(*span)] for span in spans)
    if marked == written:
        return None
    if marked.startswith(written) and not words(marked.removeprefix(written)):
        return "the twin trains on past the stop token, which the model never writes"
    if any(written == marked + stop for stop in stops):
        return "the twin leaves out the stop token that the next message begins with"
    if not text.startswith((prompt + written).removesuffix(next(filter(written.endswith, stops)))):
        return "the twin renders other text than the model meets at inference"
    if "</s>" in written and "</s>" not in marked:
        return "the twin leaves out the stop token"
    if spans[0][0] < len(prompt):
        return "the twin also trains on part of the generation prompt"
    assert spans[0][0] > len(prompt), (marked, written)
    return "the twin leaves the turn's opening untrained, though the model must write it"


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_trained_as_it_is_met_and_written_or_the_chat_is_refused(name):
    tokenizer = real_tokenizer(name)
    chats = chat_tokenizer(tokenizer)
    for shape, messages in SHAPES.items():
        tools, notes = row_of(messages).get("tools"), []
        try:
            sequences = sequences_of(chats, row_of(messages), lambda _, text, notes=notes: notes.append(text))
        except Failure as failure:
            print(f"{name}, {shape}: refused: {failure}")
            assert "chat template" in failure.message or "chatTemplate" in failure.message
            assert not shows_everything(tokenizer, messages, tools), (shape, failure.message)
            continue
        ours, stops = list(turns_of(tokenizer, sequences)), tokenizer.convert_ids_to_tokens(chats.stop_tokens())
        options = {"enable_thinking": True, "thinking": True} if any("turned on" in note for note in notes) else {}
        assert len(ours) == len(answers(messages)), shape
        for number, (prompt, written) in zip(answers(messages), ours, strict=True):
            fitting = [
                spelt
                for _, spelt in spellings(messages)
                if rendered(tokenizer, spelt[:number], tools, True, **options) == prompt
            ]
            assert fitting or "[THINK]" in prompt, (shape, prompt)
            assert all(word in written for word in words(messages[number])), (shape, written)
            assert not words(written, "Ask|Rule|Found") - {"Oslo", "Lima"}, (shape, written)
            assert written.endswith((*stops, "</s>")), (shape, written)
            wholes = [rendered(tokenizer, spelt[: number + 1], tools, **options) for spelt in fitting]
            if wholes := [
                each
                for each in wholes
                if each.startswith(prompt) and all(word in each[len(prompt) :] for word in words(messages[number]))
            ]:
                assert any((each + stop).startswith(prompt + written) for each in wholes for stop in (*stops, "")), (
                    shape,
                    written,
                )
        joins = [later[0].startswith("".join(earlier)) for earlier, later in itertools.pairwise(ours)]
        assert len(sequences) == 1 + joins.count(False), "a new sequence begins only where history is rewritten"
        print(f"{name}, {shape}: right: {why_the_twin_differs(name, messages, tools, ours, stops) or 'as any twin'}")


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "glm4moe"])
def test_preparation_is_linear_in_the_number_of_turns(name, monkeypatch):
    def messages_rendered(count):
        seen.clear()
        chat = [message for number in range(count) for message in (user(f"Ask{number}"), said(f"Reply{number}"))]
        assert len(sequences_of(chat_tokenizer(real_tokenizer(name)), row_of(chat))) == 1
        return sum(seen)

    seen, render = [], turns.render
    monkeypatch.setattr(
        turns, "render", lambda text, messages, *rest: (seen.append(len(messages)), render(text, messages, *rest))[1]
    )
    assert messages_rendered(200) < 4.2 * messages_rendered(50)
