import pytest

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import load_settings


def test_flags_override_variables_which_override_the_file(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text("port = 1\nmax-job-attempts = 5\nhost = '::1'\nallow_hub = ['x/y']\n")
    monkeypatch.setenv("PISSA_PORT", "2")
    monkeypatch.setenv("PISSA_MAX_JOB_ATTEMPTS", "6")
    monkeypatch.setenv("PISSA_ALLOW_HUB", "a/*, b/c")
    monkeypatch.setenv("PISSA_ALLOW_READ", '["/a,b"]')
    settings = load_settings(tmp_path / "c.toml", port=3, host=None)
    assert (settings.port, settings.max_job_attempts, settings.host) == (3, 6, "::1")
    assert (settings.allow_hub, settings.allow_read) == (("a/*", "b/c"), ("/a,b",))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("prot = 1", "prot is not a known setting"),
        ("_env_file = 'x'", "_env_file is not a known setting"),
        ("port = 70000", "port"),
        ("store = 'gs://bucket'", "gs://bucket"),
        ("api_key = 'hunter2 with spaces'", "api_key"),
    ],
)
def test_a_bad_setting_is_named_and_a_secret_is_not(tmp_path, text, named):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InvalidRequestError, match=named) as refusal:
        load_settings(tmp_path / "c.toml")
    assert "hunter2" not in str(refusal.value)


def test_secrets_are_taken_out_of_text(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "very/secret+value")
    text = f"very/secret+value tml-{'a' * 43} postgresql://me:p@ss@db:5432/x http://h:80/k?X-Amz-Signature=abc&n=1"
    assert redact(text) == "*** *** postgresql://***@db:5432/x http://h:80/k?X-Amz-Signature=***&n=1"
