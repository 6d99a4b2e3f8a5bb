"""The producer: plan, decompose, write, verify."""
