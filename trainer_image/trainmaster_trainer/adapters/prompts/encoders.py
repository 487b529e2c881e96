"""What is trained in prompt learning."""

import torch
from torch import nn

from trainmaster.api.prompts import PromptEncoder, PromptLearning
from trainmaster_trainer.adapters.prompts.filling import embed


class TaskPrompt(nn.Module):
    """One task's virtual tokens. With an encoder they are its outputs, which ties them to each other."""

    def __init__(self, count: int, size: int, encoder: PromptEncoder | None) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(count, size))
        self.lstm: nn.LSTM | None = None
        self.head: nn.Module = nn.Identity()
        if encoder:
            width = encoder.hidden_size or size
            if encoder.type == "lstm":
                self.lstm = nn.LSTM(size, width // 2, num_layers=2, bidirectional=True)
            first = nn.Linear(width // 2 * 2 if self.lstm else size, width)
            self.head = nn.Sequential(first, nn.GELU(), nn.Linear(width, size))

    def forward(self) -> torch.Tensor:
        if self.lstm is None:
            return self.head(self.vectors)
        # cuDNN would move the weights into a buffer of its own, behind FSDP's back.
        with torch.backends.cudnn.flags(enabled=False):
            return self.head(self.lstm(self.vectors)[0])


class VirtualPrompts(nn.Module):
    def __init__(self, settings: PromptLearning, size: int, vocabulary: int) -> None:
        super().__init__()
        encoder = settings.encoder or PromptEncoder() if settings.method == "p-tuning" else None
        self.tasks = nn.ModuleDict(
            {str(number): TaskPrompt(task.virtual_tokens, size, encoder) for number, task in enumerate(settings.tasks)}
        )
        self._vocabulary = vocabulary

    def forward(self, tokens: torch.Tensor, embedding: nn.Module) -> torch.Tensor:
        # All tasks, whichever the batch holds, so that every rank has the same gradients to reduce.
        return embed(tokens, embedding, torch.cat([prompt() for prompt in self.tasks.values()]), self._vocabulary)
