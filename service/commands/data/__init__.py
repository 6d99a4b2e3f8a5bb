"""The commands that work on a server's records and store: backup, restore and claim-store."""
