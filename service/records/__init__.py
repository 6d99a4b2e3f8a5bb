"""What the server must remember, in SQL."""
