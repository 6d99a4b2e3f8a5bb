"""The REST API. Routes only translate: the rules are in the rest of the service."""
