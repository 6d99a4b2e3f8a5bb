"""Requests and answers, defined once for the API, the SDK and the command line."""
