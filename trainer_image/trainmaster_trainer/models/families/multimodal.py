"""A language model with towers for images or sound, of which only the text model is run."""

from collections.abc import Iterator
from typing import Any

from trainmaster_trainer.models.families.base import Family


class Multimodal(Family):
    auto_class = "AutoModelForImageTextToText"

    def towers(self, model: Any) -> list[str]:
        for_text = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]
        for_text += [getattr(model, name, None) for name in self.class_head]

        def others(module: Any, prefix: str) -> Iterator[str]:
            for name, child in module.named_children():
                if not any(each in for_text for each in child.modules()):
                    yield prefix + name
                elif child not in for_text:
                    yield from others(child, f"{prefix}{name}.")

        return list(others(model, ""))
