"""The console in a real Chromium, against a real server."""

import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

from pissa_serve.clients import Client
from tests.actors.training.pool import batch
from tests.ray_cluster import eventually
from tests.service.console.browser import MARKUP, card, follow, hint, sign_in
from tests.service.pools.training import train
from tests.tiny_models import tiny_model


def test_a_new_tenant_sees_empty_pages_and_nothing_of_anothers(page, server, finished_job):
    sign_in(page, server.url, "tml-wrong")
    expect(page.get_by_role("alert")).to_have_text("The API key is wrong or has been revoked.")
    key = server.new_key()
    sign_in(page, server.url, f" {key.key} ")
    expect(page.locator("#account")).to_contain_text(key.tenant)
    expect(page.get_by_text("No init jobs yet.")).to_be_visible()
    follow(page, "Adapters")
    expect(page.get_by_text("No adapters yet.")).to_be_visible()
    follow(page, "Pools")
    expect(card(page, "chat")).to_contain_text(
        re.compile(r"ready.*TP=1 PP=1 on 1 rank.*Queued requests0.*of 4 GiB.*[1-9][\d.]* [MG]iB")
    )
    follow(page, "Usage")
    expect(page.locator("tbody td:first-child")).to_have_text([key.tenant])
    page.goto(f"{server.url}/#/jobs/{finished_job[0].id}")
    expect(page.get_by_role("alert")).to_contain_text("There is no job")
    (owner := Client(server.url, finished_job[1])).share(finished_job[0], key.tenant)
    try:
        expect(page.get_by_role("img", name="Singular values")).to_be_visible()
        expect(card(page, "Log")).to_have_count(0)
    finally:
        owner.unshare(finished_job[0], key.tenant)
    page.goto(f"{server.url}/#/constructor")
    expect(page.get_by_role("alert")).to_have_text("There is no such page.")

    follow(page, "Init jobs")
    page.route("**/v1/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
    page.unroute("**/v1/**")
    expect(page.get_by_role("alert")).to_have_count(0)
    server.admin.revoke_key(key.id)
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_job_is_checked_submitted_watched_and_cancelled(page, server, slow_ranks):
    client = Client(server.url, key := server.new_key().key)
    sign_in(page, server.url, key)
    page.get_by_label("Model").fill(f"/{MARKUP}")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("alert")).to_contain_text("<img src=x onerror=alert(1)><b>bold")
    page.get_by_label("Model").fill(str(tiny_model("llama")))
    page.get_by_label("Rank", exact=True).fill("2")
    page.get_by_text("More settings").click()
    page.get_by_label("Targets").fill("q_proj, v_proj")
    page.get_by_label("Ranks").fill("1")
    page.get_by_role("button", name="Dry run").click()
    matrices = sum(name.endswith(("q_proj.weight", "v_proj.weight")) for name in weights())
    expect(page.locator("dl")).to_contain_text(f"Matrices{matrices}LayoutTP=1 PP=1 on 1 rank")
    assert client.list_init_jobs().jobs == ()
    check_that_an_estimate_is_that_of_the_fields(page)
    check_that_a_folded_field_opens_with_its_error(page)

    page.get_by_role("button", name="Submit").click()
    expect(page.locator("progress")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".badge")).to_have_text("cancelled")
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    [job] = client.list_init_jobs().jobs
    assert (job.status, job.rank, job.cancel_requested) == ("cancelled", 2, True)
    assert job.settings["targets"] == ["q_proj", "v_proj"] and "alpha" not in job.settings
    expect(card(page, "Settings")).to_contain_text("targetsq_proj, v_proj")


def check_that_an_estimate_is_that_of_the_fields(page):
    rank, dry_run, held = page.get_by_label("Rank", exact=True), page.get_by_role("button", name="Dry run"), []
    rank.fill("3")
    expect(page.locator("dl")).to_have_count(0)
    page.route("**/dry-run", lambda route: held.append(route))
    dry_run.click()
    eventually(lambda: page.title() and held)  # routes are served only during a call to the page
    rank.fill("2")
    held[0].continue_()
    expect(dry_run).to_be_enabled()
    expect(page.locator("dl")).to_have_count(0)


def check_that_a_folded_field_opens_with_its_error(page):
    """The browser refuses the first value, and the server the others."""
    for label, value, error in (
        ("TP", "0", "greater than or equal to 1"),
        ("Alpha", "-1", "greater"),
        ("TP", "3", "See the message"),
    ):
        field = page.get_by_label(label, exact=True)
        field.fill(value)
        page.get_by_text("More settings").click()
        expect(field).to_be_hidden()
        page.get_by_role("button", name="Submit").click()
        expect(field).to_be_focused()
        expect(field).to_have_accessible_description(re.compile(error))
        field.fill("")
        expect(field).to_have_accessible_description("")


def weights():
    return load_file(Path(tiny_model("llama"), "model.safetensors"))


def test_a_finished_job_shows_what_an_fp64_svd_gives_and_its_files(page, server, finished_job):
    job, key = finished_job
    sign_in(page, server.url, key)
    follow(page, job.id)
    values = torch.linalg.svdvals(weights()["model.layers.1.mlp.up_proj.weight"].double())
    energy = 100 * values.square().cumsum(0) / values.square().sum()

    page.get_by_label("Layer", exact=True).select_option("1")
    assert hint(page, "Singular values", "up_proj, 3:") == pytest.approx(values[2].item(), rel=1e-3)
    assert hint(page, "Energy against rank", "up_proj, 3:") == pytest.approx(energy[2].item(), rel=5e-3)
    for rank in (4, 2):
        page.get_by_label("Rank", exact=True).fill(str(rank))
        assert hint(page, "Energy by layer", "up_proj, layer 1:") == pytest.approx(energy[rank - 1].item(), rel=5e-3)
    expect(page.locator(".badge")).to_have_text(["succeeded", "passed"])
    expect(page.locator("pre")).to_contain_text("Verifying")
    for name in ("adapter/adapter_model.safetensors", "manifest.json"):
        with page.expect_download() as download:
            page.get_by_role("row", name=name).get_by_role("button").click()
        assert download.value.path().read_bytes() == Path(job.info().output, name).read_bytes()
    check_the_variants(page, server)


def check_the_variants(page, server):
    """From the form to the job's page, with a quantized residual and shared experts."""
    page.get_by_role("button", name="Sign out").click()
    key = server.new_key()
    model = str(server.folder / "outputs" / key.tenant / "experts")
    shutil.copytree(tiny_model("qwen3_moe", num_hidden_layers=1), model)
    sign_in(page, server.url, key.key)
    follow(page, "Init jobs")
    page.get_by_text("More settings").click()
    for label, text in {"Model": model, "Rank": "4", "Ranks": "1", "Iterations": "2"}.items():
        page.get_by_label(label, exact=True).fill(text)
    for label, option in {"Quantize": "nf4", "Expert sharing": "outer", "Start": "orthonormal"}.items():
        page.get_by_label(label).select_option(option)
    page.get_by_role("button", name="Dry run").click()
    expect(page.get_by_role("alert")).to_contain_text("no residual to quantize")
    page.get_by_label("Start").select_option("")
    page.get_by_role("button", name="Dry run").click()
    expect(page.locator("dl")).to_contain_text("A of gate_proj, A of up_proj, B of down_projWeights in NF4")
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url("**/jobs/*")
    job = Client(server.url, key.key).init_job(page.url.rpartition("/")[2])
    job.wait(300)
    manifest = job.manifest()
    error = fmean(matrix.nf4_error for matrix in manifest.matrices if matrix.expert is None)
    expect(card(page, "Quantization")).to_contain_text(f"Iterations2Error of a matrix{100 * error:.3g}%")
    expect(page.locator("main")).to_contain_text(
        re.compile("stacked down_proj.*Plain NF4's error.*Expert sharingouter")
    )
    expect(page.locator(".badge")).to_have_text(["succeeded", "passed"])


def test_an_adapters_curves_are_live_and_its_names_stay_text(page, server):
    client = Client(server.url, key := server.new_key().key)
    adapter = client.create_adapter(tiny_model("llama"), rank=2, init="pissa", name=MARKUP, metadata={MARKUP: MARKUP})
    sign_in(page, server.url, key)
    follow(page, "Adapters")
    expect(page.locator("tbody tr")).to_contain_text(re.compile("PiSSA20device"))
    follow(page, MARKUP)
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.get_by_text("Nothing to draw yet.")).to_have_count(2)
    expect(page.get_by_text("No checkpoints yet.")).to_be_visible()

    for steps in (1, 2):
        _, stepped = train(adapter, batch(0))
        expect(page.get_by_label("Loss per token").locator("circle")).to_have_count(steps)
    shown = [float(text) for text in page.locator("output").all_text_contents()]
    assert shown == pytest.approx([adapter.history()[-1].loss, stepped.grad_norm], rel=1e-3)
    adapter.save(MARKUP).result()
    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    expect(page.locator("main img, main b")).to_have_count(0)
    follow(page, MARKUP)
    expect(page.get_by_role("cell", name="checkpoint.json")).to_be_visible()
    expect(page.locator("main img, main b")).to_have_count(0)

    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("API key")).to_be_visible()
