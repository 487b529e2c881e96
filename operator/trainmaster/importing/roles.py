"""The spellings of a chat's turns that the trainer reads without being told."""

ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value")
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
