"""From what DATA names to examples: its files, their rows, and what each row means."""
