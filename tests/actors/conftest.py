import pytest

from pissa_serve.actors.storage.store import open_store


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    root = tmp_path if request.param == "folder" else request.getfixturevalue("s3_bucket")
    return open_store(f"{root}/a root")
