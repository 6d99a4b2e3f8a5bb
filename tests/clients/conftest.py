import pytest

from tests.clients.stand_in import running_stand_in


@pytest.fixture
def stand_in():
    with running_stand_in() as server:
        yield server
