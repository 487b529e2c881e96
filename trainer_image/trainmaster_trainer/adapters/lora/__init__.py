"""LoRA and QLoRA, through PEFT's layers and in PEFT's format."""
