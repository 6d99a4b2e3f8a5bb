"""The stored formats: model files, PEFT adapters and checkpoints."""
