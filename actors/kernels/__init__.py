"""The innermost operations, the only code that differs between CPUs and GPUs."""
