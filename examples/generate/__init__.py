"""A text generator for Llama-style models, whose every layer is a PyPTO kernel."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
