"""Fine-tuning as anyone would write it with plain transformers: one example at a time, no tricks."""

import torch
import transformers


def load(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer


def labelled(tokenizer, row):
    if "context" in row:
        row = {
            "prompt": f"Context: {row['context']} Question: {row['question']} Answer:",
            "completion": f" {row['answers']['text'][0]}",
        }
    prompt = tokenizer(row["prompt"]).input_ids
    answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    return torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])


def mean_loss(model, examples):
    counts = [int((labels[0, 1:] != -100).sum()) for _, labels in examples]
    losses = [model(input_ids=tokens, labels=labels).loss for tokens, labels in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def train(model, examples, steps, learning_rate=1e-3, loss_of=mean_loss):
    """Every step sees all the examples, so that their order cannot matter. Returns losses and gradient norms."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95))
    losses, norms = [], []
    for _ in range(steps):
        loss = loss_of(model, examples)
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(parameters, 1.0)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms


def answer(model, tokenizer, prompt, limit=16):
    """The greedy answer, and whether the model stopped by itself."""
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True), int(tokens[-1]) == tokenizer.eos_token_id
