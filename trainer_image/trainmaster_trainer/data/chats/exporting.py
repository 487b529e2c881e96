"""The chat template of an export, which with no options must prompt the model as training did."""

from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats.forms import Form
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.models.description import ModelDescription


def check_options(model: ModelDescription) -> None:
    for name in model.template_options:
        if not name.isidentifier() or name not in str(model.tokenizer.chat_template):
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.data.formatOptions: the chat template has no option {name[:64]}. Check its spelling, or "
                "leave it out.",
            )


def _with_defaults(template: str, options: Json, opening: str) -> str:
    # transformers drops the line break after a tag.
    defaults = "".join(
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in options.items()
        if name.isidentifier() and name in template
    )
    if opening:  # Jinja drops a template's last line break
        template = template.removesuffix("\n") + f"{{{{ {opening!r} if add_generation_prompt else '' }}}}"
    return defaults + template


def exported_template(model: ModelDescription, turned_thinking_on: bool) -> Any:
    template, opening = model.tokenizer.chat_template, ChatTokenizer(model).missing_generation_prompt()
    options = Form(turns_thinking_on=turned_thinking_on).options(model.template_options)
    if isinstance(template, dict):
        return {name: _with_defaults(text, options, opening) for name, text in template.items()}
    return _with_defaults(template, options, opening)
