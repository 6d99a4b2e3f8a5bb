"""What a test does without a program that it needs."""

import os

import pytest


def missing(what):
    """CI installs everything, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)
