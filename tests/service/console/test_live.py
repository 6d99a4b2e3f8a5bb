"""Pages that keep themselves up to date, and what they say when a pool or the server falls silent."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

from pissa_serve.clients import Client
from tests.actors.training.pool import batch
from tests.service.console.browser import card, sign_in, stop_the_clock
from tests.tiny_models import tiny_model

REFRESH_MS = 1500


def test_scroll_positions_and_focus_outlast_a_refresh(page, server, finished_job):
    job, key = finished_job
    running = server.request("GET", f"/v1/init-jobs/{job.id}", key).json() | {"status": "running"}
    jobs, lines = [running | {"id": f"job-{number}"} for number in range(50)], ["A line"] * 200
    page.route("**/v1/init-jobs?*", lambda route: route.fulfill(json={"jobs": jobs, "next": None}))
    page.route("**/v1/init-jobs/job-20?*", lambda route: route.fulfill(json=running))
    page.route("**/v1/init-jobs/job-20/logs", lambda route: route.fulfill(body="\n".join(lines)))
    stop_the_clock(page)
    sign_in(page, server.url, key)

    link, table = page.get_by_role("link", name="job-20"), page.locator(".scroll")
    link.focus()
    table.evaluate("table => { table.scrollTop = 500; scrollTo(0, 60); }")
    jobs[20] |= {"status": "failed"}
    page.clock.run_for(REFRESH_MS)
    expect(page.get_by_role("row", name="job-20")).to_contain_text("failed")
    assert table.evaluate("table => [table.scrollTop, scrollY]") == [500, 60]
    jobs[:] = [running | {"id": "job-new"}, *jobs[:-1]]
    page.clock.run_for(REFRESH_MS)
    expect(page.locator("tbody a")).to_have_text([each["id"] for each in jobs])
    expect(link).to_be_focused()

    page.keyboard.press("Enter")
    cancel, log = page.get_by_role("button", name="Cancel"), page.locator("pre")
    cancel.focus()
    log.evaluate("log => { log.scrollTop = 300; }")
    lines.append("The last line")
    page.clock.run_for(REFRESH_MS)
    expect(log).to_contain_text("The last line")
    expect(cancel).to_be_focused()
    assert log.evaluate("log => log.scrollTop") == 300

    running["cancel_requested"] = True
    page.clock.run_for(REFRESH_MS)
    expect(page.locator(".badge")).to_have_text("cancelling")
    expect(cancel).to_have_count(0)


def test_a_frozen_server_is_noticed_within_seconds_and_so_is_its_return(page, server):
    stop_the_clock(page)
    sign_in(page, server.url, (key := server.new_key()).key)
    expect(page.get_by_text("No init jobs yet.")).to_be_visible()
    expect(page.locator("#account")).to_contain_text(key.tenant)
    notice = page.get_by_text("The server is not answering.")
    page.route("**/v1/**", lambda route: None)  # neither answered nor refused
    page.clock.run_for(8000)
    expect(notice).to_be_in_viewport()
    page.clock.run_for(24_000)
    expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
    expect(page.get_by_text("No init jobs yet.")).to_be_visible()
    page.unroute("**/v1/**")
    page.clock.run_for(REFRESH_MS)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(notice).to_have_count(0)


@contextmanager
def frozen(processes):
    assert processes
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_a_frozen_or_stopped_pool_says_so_and_counts_its_queue(page, server):
    client = Client(server.url, key := server.new_key().key)
    adapter = client.create_adapter(tiny_model("llama"), rank=2)
    [pool] = [each for each in client.list_pools() if each.name == str(tiny_model("llama"))]
    sign_in(page, f"{server.url}/#/pools", key)
    shown = card(page, pool.name)
    expect(shown).to_contain_text(f"readyPool{pool.id}")

    with frozen(server.processes("ray::RankActor")):
        futures = [adapter.forward(batch(0)) for _ in range(3)]
        with frozen(server.processes("ray::Coordinator")):
            silent = server.request("GET", f"/v1/pools/{pool.id}").json()
        queue = f"Queued requests{silent['queued_requests']}"
        assert silent["silent_seconds"] >= 5 and silent["queued_requests"] >= 3  # other tests may have left some
        expect(shown).to_contain_text(re.compile(f"not answering.*has not answered for.*{queue}.*Host memory"))
    assert all(future.result().loss > 0 for future in futures)
    expect(shown).to_contain_text("readyPool")

    page.route("**/v1/pools?*", lambda route: route.fulfill(json={"pools": [silent]}))
    page.reload()
    expect(shown).to_contain_text(re.compile(f"not answering.*{queue}$"))
    silent |= {"status": "stopped", "silent_seconds": 0}
    page.reload()
    expect(shown).to_contain_text(re.compile(f"stopped.*Its requests are kept.*{queue}"))


def test_usage_is_that_of_the_period_which_it_names(page, server, finished_job):
    sign_in(page, f"{server.url}/#/usage", finished_job[1])
    jobs = page.locator("tbody td").nth(5)
    expect(page.get_by_text("All work so far.")).to_be_visible()
    expect(jobs).not_to_have_text("0")
    page.get_by_label("Last day").fill("2001-02-03")
    expect(page.get_by_text("Work from the beginning through 2001-02-03, by days in UTC.")).to_be_visible()
    expect(jobs).to_have_text("0")
    page.get_by_label("First day").fill("2002-01-01")
    expect(page.get_by_role("alert")).to_have_text("since is later than until.")
    expect(jobs).to_have_count(0)
