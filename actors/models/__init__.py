"""Hugging Face families on Megatron: configuration, tensor names and shard geometry."""
