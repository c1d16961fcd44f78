"""An outage, in a browser: on every store, and behind a proxy with a prefix."""

import json
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from perdure.web.inspector import bulk
from tests.inspector.depot import Depot, send
from tests.inspector.test_browser import HOSTILE, press
from tests.sources.conftest import kafka  # noqa: F401
from tests.sources.support import consuming
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def depot():
    return Depot()


@pytest.fixture
def engine(engines, depot, clock):
    return engines(depot.machine, clock=clock)


@pytest.fixture
def gateway(engine, behind_gateway):
    return behind_gateway(engine)


def sign(page, button, reason="the outage", by="Ada"):
    page.get_by_label("Your name").fill(by)
    page.get_by_label("Reason").fill(reason)
    press(page, button)


def notice(page, words):
    expect(page.locator(".notice")).to_contain_text(words)


def test_the_timeline_tells_what_happened_and_holds_still(engine, depot, gateway, page):
    send(engine, "MAIL", "a")
    engine.send("a", {"type": "NOTE", "refuse": "not on a Sunday"})
    page.goto(f"{gateway.url}/ui/instances/a")
    expect(page.locator("#waiting")).to_contain_text("1 Jan 2030, 01:00:00 UTC")
    expect(page.locator(".aside")).to_contain_text(["NOTE Waiting", "The action mail failed"])
    expect(page.locator("#step-2 .effects li")).to_contain_text(["log · at once", "Attempt 3 failed after 0 ms", "fax"])
    depot.is_down = False
    engine.retry("a", by="Ada", reason="mail is back")
    engine.work(until_idle=True)
    engine.send_many([*(("a", {"type": "NOTE", "note": n}) for n in range(300)), ("a", "PAY")])
    engine.work(until_idle=True)
    expect(page.locator("#step-305 .effects")).to_contain_text("1 step done: reserve 299")
    expect(page.locator("#step-305 .effects")).to_contain_text('Progress: {"at":299}')

    page.get_by_label("Kind of step").select_option("trouble")
    press(page, "Filter")
    expect(page.locator(".timeline .marker")).to_have_text(["4", "2"])
    expect(page.locator("#step-4")).to_contain_text("Not on a Sunday")
    expect(page.locator("#step-2")).to_contain_text("mail · 4 attempts")
    page.get_by_label("Step or time").fill("3")
    press(page, "Go")
    expect(page.locator("[aria-current=step]")).to_contain_text("By Ada: mail is back")
    press(page, "Latest", "link")
    press(page, "First", "link")
    expect(page.locator("[aria-current=step]")).to_contain_text("Started")

    press(page, "Latest", "link")
    row = page.locator("#step-280")
    row.scroll_into_view_if_needed()
    page.locator("#context pre").select_text()
    before, selected = row.bounding_box(), page.evaluate("String(getSelection())")
    engine.edit("a", {"note": "changed"}, reason="a test")
    engine.pause("a")
    expect(page.locator("h1")).to_contain_text("Paused")
    assert row.bounding_box() == pytest.approx(before, abs=1)
    assert page.evaluate("String(getSelection())") == selected != ""
    page.evaluate("getSelection().empty(), scrollTo(0, 9999)")
    expect(page.locator("#context")).to_contain_text("changed")
    gateway.is_down = True
    expect(page.get_by_text("Not updating")).to_be_in_viewport()


def test_a_parent_names_the_child_that_holds_it_up_or_has_failed(engine, gateway, page):
    send(engine, "SPLIT", "p")
    done, failing, slow = sorted(each.id for each in engine.list(parent="p"))
    send(engine, "END", done)
    send(engine, "PAY", failing)
    page.goto(f"{gateway.url}/ui/instances/p")
    expect(page.locator("#children header .tag")).to_have_text(["1 incident", "2 active", "1 done"])
    expect(page.locator("#waiting li a")).to_have_text([failing, slow])
    page.locator("#incident").get_by_role("link", name=failing).click()
    expect(page.locator("h1 bdi")).to_have_text(failing)


def test_many_are_changed_at_once_with_the_count_first(engine, depot, gateway, page, monkeypatch, clock):
    monkeypatch.setattr(bulk, "PAGE", 5)
    monkeypatch.setattr(bulk, "SECONDS_A_REQUEST", 0)
    send(engine, "PAY", *(f"pay-{n}" for n in range(12)))
    send(engine, "MAIL", "other")
    page.goto(f"{gateway.url}/ui/incidents")
    press(page, "Retry all…", "link")
    expect(page.locator("h1")).to_have_text("Retry 12 instances?")
    clock.advance(1)
    send(engine, "PAY", "late")
    sign(page, "Retry 12 instances")
    expect(page.locator("main")).to_contain_text("It has finished.")
    expect(page.locator("h1")).to_have_text("Retried 12 of 12 instances")
    assert {each.id for each in engine.list(incident=True)} == {"other", "late"}
    assert [(each.action, each.by, each.reason) for each in engine.audit()] == [("retry", "Ada", "the outage")] * 12

    page.goto(f"{gateway.url}/ui/instances?search=PAY-1")
    press(page, "Cancel all…", "link")
    expect(page.get_by_label("Your name")).to_have_value("Ada")
    engine.cancel("pay-10")
    press(page, "Cancel 3 instances")
    expect(page.locator("main")).to_contain_text("1 had changed meanwhile")
    assert {each.id for each in engine.list(status="stopped")} == {"pay-1", "pay-10", "pay-11"}


def test_dead_letters_from_a_broker_are_corrected_and_retried(engine, gateway, page, kafka):  # noqa: F811
    engine.start("depot", "a")
    kafka.publish([b'{"type": "NOTE", "note": \xff' + HOSTILE.encode(), *({"instance_id": "b", "event": "MAIL"},) * 3])
    with consuming(engine, kafka.url):
        until(lambda: len(engine.dead_letters()) == 4)
    engine.start("depot", "b")
    page.goto(f"{gateway.url}/ui/dead-letters")
    press(page, "Retry all…", "link")
    sign(page, "Retry 3 dead letters")
    expect(page.locator("h1")).to_have_text("Retried 3 of 3 dead letters")
    assert engine.get("b").waiting_events == 3
    press(page, "Go back", "link")
    press(page, "Retry…", "link")
    press(page, "Retry")
    expect(page.get_by_role("alert")).to_be_visible()
    press(page, "Go back", "link")
    press(page, "Correct…", "link")
    assert page.get_by_label("Event, as JSON").input_value().endswith(HOSTILE)
    page.get_by_label("Instance").fill("a")
    page.get_by_label("Event, as JSON").fill('{"type": "NOTE", "note": "mended"}')
    sign(page, "Retry as corrected", "a stray byte")
    expect(page.get_by_text("No dead letters")).to_be_visible()
    engine.work(until_idle=True)
    assert (engine.get("a").context["note"], engine.audit("a")[0].reason) == ("mended", "a stray byte")


def test_a_form_comes_from_its_model_and_applies_once_after_a_time_out(engine, gateway, page):
    engine.start("depot", "a")
    page.goto(f"{gateway.url}/ui/instances/a")
    press(page, "REFUND", "link")
    page.get_by_label("amount").fill("-1")
    page.get_by_label("method").select_option(label="cash")
    sign(page, "Send event")
    expect(page.locator("label:has([aria-invalid])")).to_contain_text("greater than 0")
    page.get_by_label("amount").fill("500")
    press(page, "Send event")
    expect(page.get_by_role("alert")).to_contain_text("over your authority in cash")
    page.get_by_label("amount").fill("12.10")
    page.get_by_label("lines").fill("[7]")
    press(page, "Send event")
    notice(page, "applied")
    refund = {"type": "REFUND", "amount": "12.10", "count": 1, "method": "cash", "urgent": False, "lines": [7]}
    assert (engine.get("a").context["refund"], engine.get("a").version) == (refund, 2)

    press(page, "MAIL", "link")
    gateway.times_out = True
    press(page, "Send event")
    expect(page.locator("body")).to_contain_text("504")
    page.go_back()
    expect(page.locator("h1")).to_have_text("Already done")
    assert [each.event["type"] for each in engine.history("a")] == ["xstate.init", "REFUND", "MAIL"]


def test_no_notice_claims_what_did_not_happen(engine, gateway, page):
    send(engine, "MAIL", "two")
    page.goto(f"{gateway.url}/ui/instances/two/confirm/skip")
    page.get_by_label("Your name").fill("Ada")
    page.get_by_role("button", name="Skip").dblclick()
    notice(page, "Skipped.")
    engine.work(until_idle=True)
    page.go_back()
    expect(page.locator("h1")).to_have_text("Already done")
    assert engine.get("two").incident.name == "fax"

    for verb, button in ("cancel", "Cancel instance"), ("pause", "Pause"):
        engine.start("depot", verb)
        page.goto(f"{gateway.url}/ui/instances/{verb}/confirm/{verb}")
        engine.send(verb, "SHIP")
        press(page, button)
        notice(page, "It had already ended, so nothing was changed.")
        expect(page.locator("h1 .tag")).to_have_text(["Done"])

    send(engine, "PAY", "pay")
    page.goto(f"{gateway.url}/ui/instances/pay/confirm/skip")
    press(page, "Skip")
    expect(page.get_by_role("alert")).to_contain_text("cannot take None as the output of 'charge'")
    page.get_by_label("The output").fill('{"ref": "by hand"}')
    press(page, "Skip")
    notice(page, "Skipped.")


def test_edit_rollback_fork_and_erase_keep_hostile_text_as_text(engine, gateway, page, clock):
    def check(text=HOSTILE):
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.set_viewport_size({"width": 360, "height": 700})
    engine.start("depot", HOSTILE, {"note": "first", "junk": 1})
    page.goto(f"{gateway.url}/ui/instances")
    press(page, HOSTILE, "link")
    press(page, "Edit…", "link")
    check()
    page.get_by_label("Context").fill(json.dumps({"note": HOSTILE, HOSTILE: f"</textarea>{HOSTILE}"}))
    sign(page, "Save context", HOSTILE, HOSTILE)
    check(f"By {HOSTILE}: {HOSTILE}")
    assert list(engine.get(HOSTILE).context) == ["note", HOSTILE]
    engine.send(HOSTILE, {"type": "NOTE", "refuse": f". {HOSTILE}"})
    send(engine, "PAY", HOSTILE)
    page.reload()
    for words in f". {HOSTILE}", f"ms: ConnectionError: {HOSTILE}", f"done: reserve {HOSTILE}":
        check(words)
    page.get_by_label("Text in the event").fill(HOSTILE)
    press(page, "Filter")
    expect(page.locator(".timeline .marker")).to_have_text(["3", "2"])
    press(page, "Retry…", "link")
    check()

    engine.skip(HOSTILE, {"ref": "R"})
    engine.work(until_idle=True)
    clock.advance("2h")
    press(page, "Go back", "link")
    page.locator("#to-step-1").click()
    press(page, "Roll back to here…", "link")
    check("Timers that will fire at once 1h (depot.open) 1 Jan 2030, 01:00:00 UTC")
    expect(page.locator(".differences ins")).to_have_text(['"first"', "1"])
    press(page, "Roll back")
    notice(page, "Rolled back.")

    page.locator("#to-step-2").click()
    expect(page.locator("#step-2 .change")).to_be_visible()
    press(page, "Fork from here…", "link")
    check()
    page.get_by_label("Id of the new").fill("copy")
    press(page, "Fork")
    expect(page.locator("h1 bdi")).to_have_text("copy")
    assert engine.get("copy").context == engine.snapshot_at(HOSTILE, 2).context
    press(page, "Erase…", "link")
    sign(page, "Erase for good", HOSTILE, HOSTILE)
    notice(page, "erased")
    check()
    page.goto(f"{gateway.url}/ui/instances/copy")
    check(f"was erased on 1 Jan 2030, 02:00:00 UTC by {HOSTILE}")
    press(page, "Search for it", "link")
    expect(page.get_by_role("searchbox")).to_have_value("copy")
    page.goto(f"{gateway.url}/ui/bulk/instances/pause?{urlencode({'search': HOSTILE})}")
    check(f"search: {HOSTILE}")


def test_a_form_outlives_its_login_and_a_copied_cookie_does_not(engine, behind_gateway, page):
    def log_in():
        page.get_by_label("Token").fill("secret")
        press(page, "Log in")

    engine.start("depot", "a")
    site = behind_gateway(engine, token="secret").url
    page.goto(f"{site}/ui/instances/a/confirm/send?type=NOTE")
    log_in()
    page.get_by_label("Payload").fill('{"note": "</textarea><img src=x>"}')
    page.context.clear_cookies()
    sign(page, "Send event")
    expect(page.get_by_role("status")).to_contain_text("the form was not carried out")
    log_in()
    expect(page.get_by_label("Payload")).to_have_value('{"note": "</textarea><img src=x>"}')
    assert engine.get("a").version == 1
    press(page, "Send event")
    notice(page, "applied")

    copied = page.context.cookies()
    press(page, "Log out")
    expect(page.get_by_label("Token")).to_be_visible()
    page.context.add_cookies(copied)
    page.goto(f"{site}/ui/instances/a")
    expect(page.get_by_label("Token")).to_be_visible()
