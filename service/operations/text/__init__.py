"""Between text and a model's tokens. All but `workers` runs in processes of its own, with transformers."""
