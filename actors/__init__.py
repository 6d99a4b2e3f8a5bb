"""All that runs on a rank, and the thin Ray layer that places ranks."""
