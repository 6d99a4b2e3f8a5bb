"""The console and the SDK behind a TLS proxy with a path prefix, on jobs that write to S3."""

from statistics import fmean
from urllib.parse import quote

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients import Client
from pissa_serve.clients.errors import NotFoundError
from tests.pissa_server import QUICK
from tests.service.console.browser import card, hint, sign_in, watched_page
from tests.service.console.proxy import tls_proxy
from tests.tiny_models import tiny_model


def test_a_job_is_submitted_once_shows_its_own_results_and_then_that_they_are_gone(
    browser, server, s3_bucket, tmp_path, monkeypatch
):
    model, output = tiny_model("qwen3_moe", num_hidden_layers=1), open_store(f"{s3_bucket}/run")
    with (
        tls_proxy(server.port, tmp_path) as proxy,
        watched_page(browser, proxy.url, ignore_https_errors=True) as page,
    ):
        monkeypatch.setattr("certifi.where", lambda: str(proxy.certificate))
        client = Client(proxy.url, server.key)
        sign_in(page, f"{proxy.url}/", server.key)
        page.get_by_text("More settings").click()
        fields = {"Model": model, "Rank": 4, "Output": output.location, "Expert rank": 2, "Ranks": 1}
        for label, value in fields.items():
            page.get_by_label(label, exact=True).fill(str(value))
        page.get_by_label("Verify").uncheck()
        proxy.to_lose.add(("POST", "/v1/init-jobs"))
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_role("alert")).to_have_text("The server answered 504.")
        page.get_by_role("button", name="Submit").click()
        page.wait_for_url("**/jobs/*")
        first = client.init_job(page.url.rpartition("/")[2])
        assert [job.id for job in client.list_init_jobs().jobs if job.output == output.location] == [first.id]
        expect(card(page, "Settings")).to_contain_text(f"rank4expert_rank2ranks1verifyfalseoutput{output.location}")

        first.wait(300)
        check_the_shares(page, load_file(model / "model.safetensors"))
        name = "adapter/adapter_model.safetensors"
        with page.expect_download() as download:
            page.get_by_role("row", name=name).get_by_role("button").click()
        assert download.value.path().read_bytes() == output.read(name)
        assert (first.download(tmp_path / "copy") / name).read_bytes() == output.read(name)

        output.clear()
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text(f"is gone: it is no longer at {output.location}")
        second = client.submit_init(tiny_model("llama"), output=output.location, **QUICK)
        second.wait(300)
        expect(page.get_by_role("alert")).to_contain_text(f"is gone: {output.location} now holds another")
        expect(page.get_by_role("img", name="Singular values")).to_have_count(0)
        for use in (
            first.manifest,
            lambda: first.download(tmp_path / "again"),
            lambda: client.create_adapter(tiny_model("llama"), job=first),
        ):
            with pytest.raises(NotFoundError, match="now holds another"):
                use()
        assert second.manifest().settings.rank == QUICK["rank"]
        first.delete()
        second.delete()

        adapter = client.create_adapter(tiny_model("llama"), rank=2, name=f"{first.id}/a?b#c 100%")
        name, saved = adapter.info().name, adapter.save("x/y").result()
        page.goto(f"{proxy.url}/#/adapters/{quote(name, safe='')}")
        expect(page.get_by_role("link", name="x/y")).to_be_visible()
        page.goto(f"{proxy.url}/#/checkpoints/{quote(name, safe='')}@x/y")
        expect(page.get_by_text(saved.id)).to_be_visible()
        client.delete_checkpoint(f"{name}@x/y")
        client.adapter(name).delete()


def check_the_shares(page, weights):
    """Against an fp64 SVD. The experts have rank 2, and the attention 4."""

    def mean_share(part, rank):
        squares = [torch.linalg.svdvals(w.double()).square() for name, w in weights.items() if part(name)]
        return pytest.approx(fmean(100 * float(each[:rank].sum() / each.sum()) for each in squares), rel=6e-3)

    def attention(name):
        return "self_attn" in name and "_proj" in name

    def experts(name):
        return ".experts." in name

    def summary():
        return [float(word.rstrip("%.")) for word in page.locator("output").text_content().split() if "%" in word]

    for rank, row in ((3, "expert up_proj at rank 2"), (2, "expert up_proj"), (1, "expert up_proj")):
        page.get_by_role("slider", name="Rank").fill(str(rank))
        expected = mean_share(lambda name: experts(name) and "up_proj" in name, min(rank, 2))
        assert hint(page, "Energy by layer", f"{row}, layer 0:") == expected
        assert hint(page, "Energy by layer", "q_proj, layer 0:") == mean_share(lambda name: "q_proj" in name, rank)
    assert summary() == [mean_share(lambda name: attention(name) or experts(name), 1)]
    page.get_by_role("slider", name="Rank").fill("4")
    assert summary() == [mean_share(attention, 4), mean_share(experts, 2)]
