"""`trainmaster generate`."""

import json
import sys
from typing import Annotated

import typer

from trainmaster.api.answering import Answerer, Decoding, Reply
from trainmaster.api.reasons import Failure
from trainmaster.cli.arguments import INVALID, Volumes, fail, printable, read_volumes
from trainmaster.cli.tools import call_tool, explained

app = typer.Typer()


def _show(reply: Reply) -> None:
    typer.echo(printable(reply.text))
    if reply.is_cut and sys.stderr.isatty():
        typer.secho("(The answer was cut. --max-tokens allows a longer one.)", dim=True, err=True)


def _converse(model: Answerer, system: str | None) -> None:
    is_typed, messages = sys.stdin.isatty(), list[dict[str, str]]()
    if is_typed:
        memory = "/reset begins anew" if model.is_chat else "It was not trained on chats, so each line stands alone"
        typer.echo(f"{memory}. Ctrl-D ends.\n> ", nl=False, err=True)
    for line in sys.stdin:
        if (text := line.strip()) == "/reset":
            messages = []
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                _show(reply := model.answer(json.dumps({"messages": asked}) if model.is_chat else text, system))
                messages = [*asked, {"role": "assistant", "content": reply.text}]
            except Failure as failure:
                if not is_typed:
                    raise
                typer.echo(printable(failure.message), err=True)
        if is_typed:
            typer.echo("> ", nl=False, err=True)


@app.command()
def generate(
    output: Annotated[str, typer.Argument(metavar="OUTPUT_DIR", help="A job's output.location, or a model's folder.")],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Text, or a row as JSON. Left out, a conversation begins.")
    ] = None,
    file: Annotated[
        str | None, typer.Option("--file", "-f", help="Answer each row or line of this file, as lines of JSON.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message, for prompts that have none.")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=100, help="Sample at this temperature. 0 is greedy.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample among the likeliest tokens with this mass.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes the samples repeatable.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. Default: 512 in a chat, else 128.")
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Which of the learned prompts to use.")] = None,
    step: Annotated[int | None, typer.Option(min=1, help="Use that step's checkpoint.")] = None,
    volumes: Volumes = None,
) -> None:
    """Try a finished job's result: one prompt, a conversation, or a file. Prompts are framed as its rows were."""
    if file and prompt is not None:
        fail("Give PROMPT or --file, not both.", INVALID)
    if top_p < 1 and not temperature:
        fail("--top-p: greedy answers are not sampled. Add --temperature, such as 0.7.", INVALID)
    decoding = Decoding(max_tokens, temperature, top_p, seed)
    with explained(), call_tool("generate", output, task, decoding, read_volumes(volumes, []), step) as model:
        if prompt is not None:
            _show(model.answer(prompt, system))
        elif file:
            for row, reply in model.answer_file(file, system):
                line = json.dumps({"row": row, "answer": reply.text, "cut": reply.is_cut}, ensure_ascii=False)
                typer.echo("".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line))
        else:
            _converse(model, system)
