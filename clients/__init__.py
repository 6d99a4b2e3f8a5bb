"""The light client: schemas, errors, the SDK and the command line. It needs neither torch nor Ray."""
