"""`pissa train`: a client of a server, or of one that it starts. It lives here because it needs a tokenizer."""
