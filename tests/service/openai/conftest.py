import pytest

from tests.service.openai.user import User


@pytest.fixture
def user(server):
    made = User(server)
    with made.native, made.openai:
        yield made
