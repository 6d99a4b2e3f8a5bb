"""A model, layer by layer: what each block computes and which tensors it has. No torch."""
