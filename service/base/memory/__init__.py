"""What a pool needs of a machine's memory, known before any rank starts. No Ray."""
