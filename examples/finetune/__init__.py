"""Fine-tuning a Llama model through differentiable kernels."""
