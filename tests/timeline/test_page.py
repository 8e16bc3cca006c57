"""The timeline's page, as a reader meets it in Chromium."""

import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import Error, expect

from outlast.cli.main import main
from outlast.protocol import records as r
from support.environments.browser import chromium
from support.logs import Log
from support.runs import ROOT

MARKUP = [
    "</script><script>alert(1)</script>",
    "<!--<script>",
    "\"'><img src=x onerror=alert(1)>",
    "a\u2028b\u2029c &amp; $data ${script} \\u003c 損失 🔥",
    "__proto__",
]


@pytest.fixture
def browser(tmp_path):
    with chromium(tmp_path) as browser:
        yield browser
    assert not browser.complaints
    assert all(re.fullmatch(r"file://.*/page-\d+\.html", url) for url in browser.requests)


@pytest.fixture
def show(browser, tmp_path):
    def show(folder, *fragment, **options):
        path = tmp_path / f"page-{len(browser.requests)}.html"
        assert main(["timeline", str(folder), "-o", str(path)]) == 0
        return browser.open(path, *fragment, **options)

    return show


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "run")


def row(page, name):
    return page.get_by_role("group", name=name)


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def hover(page, element):
    page.mouse.move(*centre(element))
    return page.locator("#tip")


def figures(page):
    names, values = (page.locator(tag).all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def test_text_from_a_run_stays_text(show, browser, tmp_path):
    log = Log(tmp_path / "<b onclick=alert(1)>$style").launch(*MARKUP)
    for rank, text in enumerate(MARKUP):
        log.train(10, lambda step: dict.fromkeys(MARKUP, step)).fail(rank, text, f"E: {text}")
        log.train(5).add(r.CheckpointCommitted(text, log.step, 1, 1, True, {text: 1}))
        log.add(r.Warned(text))
    page = show(log.train(5).end(1, "\n".join([*MARKUP, "\x1b[2J\u202eevil"])).folder)

    assert page.title().startswith("<b onclick=alert(1)>$style")
    assert page.locator("#reason").text_content() == "\n".join([*MARKUP, "\\x1b[2J\\u202eevil"])
    alarms = page.locator("#alarms li").all_text_contents()
    assert alarms[1:] == [f"WARNING: {text}" for text in MARKUP]
    assert page.locator("#lanes .label bdi").all_text_contents() == sorted(MARKUP)
    assert page.locator("#metric-name option").all_text_contents() == ["loss", *MARKUP]
    for place, text in enumerate(MARKUP):
        tip = hover(page, row(page, "Checkpoints").locator(".mark").nth(place))
        assert f"checkpoint {text}" in tip.text_content()
        tip = hover(page, page.get_by_label("Failures", exact=True).locator(".mark").nth(place))
        assert f"on {text} failed" in tip.text_content()
    for place, text in enumerate(MARKUP):
        page.click("#next")
        assert text.split("\u2028")[0] in page.locator("#opened pre").text_content()
        page.select_option("#metric-name", index=place + 1)
        row(page, "The curve of").first.press("Home")
        assert page.locator("#tip").text_content().startswith(f"{text}: 1")
        page.get_by_label("Failures", exact=True).press("Home")
        for key in ["ArrowRight"] * place + ["Enter"]:
            page.keyboard.press(key)
    assert (page.locator("script").count(), page.locator("img, [onclick]").count()) == (2, 0)

    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<i>'")
    refused = """() => new Promise((resolve) => {
        addEventListener("securitypolicyviolation", (event) => {
            if (event.effectiveDirective === "connect-src") resolve(event.disposition);
        });
        fetch("data:,").then(() => resolve("fetched"), () => {});
    })"""
    assert page.evaluate(refused) == "enforce"
    browser.complaints[:] = [c for c in browser.complaints if not re.search("Trusted|data:,", c)]


def test_a_short_incident_in_a_long_run_is_reached_by_pointer_and_by_keyboard(show, log):
    log.launch("a", "b").train(30, step_s=1e4).fail(1, "b", "KeyError: first").save(loss=0.25)
    log.train(30, step_s=1e4).fail(0, "a", "KeyError: second").train(5, step_s=1e4).end()
    page = show(log.folder)
    tip, span = page.locator("#tip"), page.locator("#span")
    assert figures(page)["Failures"] == "2"
    widths = [rect.bounding_box()["width"] for rect in page.locator("#bar rect").all()]
    assert sum(widths) == pytest.approx(page.locator("#bar").bounding_box()["width"], abs=1)
    expect(hover(page, row(page, "Checkpoints").locator(".mark"))).to_contain_text("loss 0.25")
    expect(hover(page, row(page, "Recoveries").locator(".mark").first)).to_contain_text("a peer")

    cross = row(page, "b, 1 failure").locator(".mark")
    expect(hover(page, cross)).to_contain_text("Jan 4 23:20:02.00 · step 30 · training again after")
    page.mouse.click(*centre(cross))
    expect(span).to_have_text("0.80 s shown")
    expect(page.locator("#entries li")).to_have_count(2)
    band = row(page, "Recoveries").locator(".band")
    assert band.bounding_box()["width"] > 200
    assert centre(cross)[0] == pytest.approx(band.bounding_box()["x"], abs=1)
    expect(page).to_have_url(re.compile(r"#300001\.7-300002\.5$"))
    expect(show(log.folder, "#300001.7-300002.5").locator("#span")).to_have_text("0.80 s shown")

    for key in ("0", "Escape"):
        page.keyboard.press(key)
    expect(page.locator("#opened")).to_be_hidden()
    page.focus("#next")
    for key in ("Tab", "ArrowDown"):
        page.keyboard.press(key)
    expect(tip).to_contain_text("KeyError: first")
    page.keyboard.press("ArrowRight")
    expect(tip).to_contain_text("KeyError: second")
    page.keyboard.press("Enter")
    expect(page.locator("#opened pre")).to_contain_text("Traceback:")
    page.keyboard.press("-")
    expect(span).to_have_text("2.40 s shown")

    plot = row(page, "Recoveries").locator(".plot").bounding_box()
    page.mouse.move(plot["x"] + plot["width"] / 4, plot["y"] + 5)
    page.mouse.down()
    page.mouse.move(plot["x"] + plot["width"] * 3 / 4, plot["y"] + 5)
    page.mouse.up()
    expect(span).to_have_text("1.20 s shown")


def test_curves_show_what_is_not_finite_and_what_was_redone_across_a_long_gap(show, log):
    odd = {20: "nan", 30: "inf", 40: "-inf", 50: 1e308, 55: -1e308}

    def metrics(step):
        return {"loss": odd.get(step, 10 / step), "flat": 0}

    log.launch("a").train(100, metrics).end(75)
    log.step = 80
    page = show(log.launch("a", after=30 * 86400).train(100, metrics).end().folder)
    curve = row(page, "The curve of loss")
    assert curve.locator("text.bad").all_text_contents() == ["NaN", "+∞", "\N{MINUS SIGN}∞"]
    width = curve.locator(".plot").bounding_box()["width"]
    assert curve.locator(".undone").bounding_box()["width"] == pytest.approx(width / 10, rel=0.15)
    assert curve.locator(".curve").bounding_box()["height"] > 100  # Despite the outliers.
    expect(curve.locator(".beyond")).to_have_count(1)
    expect(row(page, "What the job was doing")).to_contain_text("30 d 0 h")
    for control in (".trim", ".log", ".trim"):
        page.click(f"#metric {control}")
        expect(curve.locator(".curve")).to_have_count(1)
    page.click("#metric .log")
    page.select_option("#metric-name", "flat")
    assert row(page, "The curve of flat").locator(".curve").bounding_box()["height"] < 10


@pytest.mark.long
def test_a_week_on_a_thousand_nodes_stays_readable_in_light_and_dark(show, tmp_path):
    week = [sys.executable, ROOT / "benchmarks/jobs/week.py", tmp_path / "week", "1000"]
    steps = int(subprocess.check_output(week))
    page = show(tmp_path / "week", color_scheme="dark")
    assert steps > 1_000_000
    assert figures(page).items() >= {"Nodes": "1,000", "Step": f"{steps:,}"}.items()
    assert next(tmp_path.glob("page-*.html")).stat().st_size < 8 * 2**20
    assert page.locator("*").count() < 2500

    names = page.locator("#lanes .label bdi")
    assert set(names.all_text_contents()[:3]) == {"gpu-0428", "gpu-0571", "gpu-0714"}
    page.select_option("#node-order", "name")
    page.locator("#lanes .row").first.focus()
    for _ in range(20):
        page.keyboard.press("ArrowDown")
    expect(row(page, "gpu-0020")).to_be_focused()
    page.click("#next")
    host = re.search(r"gpu-\d+", page.locator("#opened").text_content())[0]
    expect(row(page, host).locator(".mark")).to_be_in_viewport()
    page.fill("#node-filter", "u-0999")
    expect(names).to_have_text(["gpu-0999"])
    page.click("#zoom-all")
    page.fill("#log-filter", "gpu-0571 was lost")
    expect(page.locator("#entries li").last).to_contain_text("gpu-0571 was lost")

    def brightness(name):
        colour = page.evaluate("(name) => getComputedStyle(document.body)[name]", name)
        return sum(map(int, re.findall(r"\d+", colour))) / 765

    assert brightness("backgroundColor") < 0.2 < 0.8 < brightness("color")
    page.click("#theme")
    assert brightness("color") < 0.2 < 0.8 < brightness("backgroundColor")
    page.set_viewport_size({"width": 420, "height": 800})
    expect(page.locator("#axis .plot")).to_have_attribute("width", re.compile(r"^2\d\d$"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_empty_and_old_runs_give_a_page(show, log):
    page = show(log.folder)
    expect(page.locator("#reason")).to_have_text("The event log has no events yet.")
    expect(page.locator("#chart")).to_be_hidden()
    page = show(log.add(r.RunStarted("id", 1, "a", "run", False)).folder)
    expect(page.locator("#entries")).to_contain_text("launched on a")
    page = show(ROOT / "tests/fixtures/reports-v1")
    assert page.locator("#state").text_content() == "stopped"
    expect(hover(page, page.locator(".mark.damaged"))).to_contain_text("ZeroDivisionError")


def test_a_real_plain_script_is_drawn_live_and_after_a_crash(show, lab):
    script = lab.script("""
        import os, signal
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError("</script> is bad")
        print("second try", flush=True)
        signal.pause()
    """)
    run = lab.start("--max-restarts", 1, "--no-preload", script)
    run.wait_for("second try")
    lab.wait_for_events("workers_launched", 2)
    page = show(lab.run_dir)
    assert page.locator("#state").text_content() == "running"
    assert "Step" not in figures(page)
    expect(page.locator("#metric")).to_contain_text("None was recorded")
    expect(hover(page, page.locator("#lanes .mark"))).to_contain_text("</script> is bad")

    run.signal(signal.SIGKILL)
    run.exits(-signal.SIGKILL)
    page = show(lab.run_dir)
    assert page.locator("#state").text_content() == "crashed"
    expect(page.locator("#entries li").last).to_contain_text("the last sign of life")
