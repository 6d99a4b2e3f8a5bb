"""The Python SDK. Each call is written once, as a flow that either transport can run."""
