"""Tinker's wire protocol, translated into calls of the same core that serves `/v1`."""
