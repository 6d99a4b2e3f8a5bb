"""The commands that run on the server's side. They join the command line through entry points."""
