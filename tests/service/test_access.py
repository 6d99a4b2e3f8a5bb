import pytest

from pissa_serve.clients.errors import ForbiddenError, InvalidRequestError
from pissa_serve.service.base.access import Access
from pissa_serve.service.base.principal import ADMIN, Principal
from pissa_serve.service.base.settings import Settings


@pytest.fixture
def access(tmp_path):
    def build(tenant="ann", **lists):
        return Access(Settings(data_dir=tmp_path / "data", **lists), Principal(tenant))

    return build


def test_by_default_a_tenant_has_only_its_own_part_of_the_store(access, tmp_path):
    ann = access()
    assert ann.writable(f"{ann.home}/run") == ann.model(f"{ann.home}/run") == f"{ann.home}/run"
    for place in (f"{ann.home}e", f"{ann.home}/../bob", f"{ann.home}/..", str(tmp_path), "s3://bucket/x", "org/model"):
        for check in (ann.model, ann.writable):
            with pytest.raises(ForbiddenError):
                check(place)
        assert access(ADMIN).model(place)


def test_lists_allow_whole_path_segments_and_writing_implies_reading(access, tmp_path):
    ann = access(allow_read=[f"{tmp_path}/models", "s3://shared/models/"], allow_write=["s3://out/{tenant}"])
    for place in (f"{tmp_path}/models/a", "s3://shared/models", "S3://shared/models/a", "s3://out/ann/x"):
        assert ann.model(place).lower() == place.lower()
    for place in (
        f"{tmp_path}/models2",
        f"{tmp_path}/models/../x",
        "s3://shared/models2",
        "s3://shared",
        "s3://out/bob",
    ):
        with pytest.raises(ForbiddenError):
            ann.model(place)
    with pytest.raises(ForbiddenError):
        ann.writable("s3://shared/models/a")
    for place in ("s3://out/ann/../bob", "http://127.0.0.1/model"):
        with pytest.raises(InvalidRequestError):
            ann.model(place)


def test_a_wide_list_never_opens_the_servers_data(access, tmp_path):
    ann = access(allow_write=["/", "s3://all"], store="s3://all/store")
    assert ann.writable(f"{tmp_path}/elsewhere") and ann.writable("s3://all/elsewhere")
    for place in (f"{tmp_path}/data", f"{tmp_path}/data/logs", str(tmp_path), "s3://all/store/tenants/bob", "s3://all"):
        with pytest.raises(ForbiddenError):
            ann.readable(place)


def test_links_count_as_where_they_lead(access, tmp_path):
    for folder in ("models/good", "models/bad", "models/blobs", "private"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "models/good/config.json").symlink_to("../blobs/1")
    (tmp_path / "models/bad/config.json").symlink_to(tmp_path / "private/config.json")
    (tmp_path / "models/door").symlink_to(tmp_path / "private")
    (tmp_path / "alias").symlink_to(tmp_path / "models")
    ann = access(allow_write=[str(tmp_path / "alias")])
    assert ann.model(f"{tmp_path}/alias/good") == f"{tmp_path}/models/good"
    for place in ("bad", "door", "door/new", "bad/config.json"):
        with pytest.raises(ForbiddenError):
            ann.writable(f"{tmp_path}/models/{place}")


def test_a_hub_pattern_does_not_open_a_folder_of_that_name(access, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Org/local").mkdir(parents=True)
    ann = access(allow_hub=["Org/*"])
    assert ann.model("org/model") == "org/model"
    for name in ("Org/local", "Org/../etc", "Other/model"):
        with pytest.raises(ForbiddenError):
            ann.model(name)
