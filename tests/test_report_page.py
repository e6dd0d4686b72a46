"""The report as a reader uses it, in a real browser."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import read_jsonl, tiny_tokenizer, write_jsonl
from reports import MARKUP, chart, chromium, facts, metrics_run, rollout, stored_run, texts, visiting

import report
from nanoagentrl.report import write_comparison, write_report
from nanoagentrl.run.metrics import rollout_rows
from nanoagentrl.trajectory import Grade, TokenSequence

RUN = "$a$ <b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds one.html, of a run of 10 steps that has no rollouts of step 7, and both.html, of 2 settings and 3 seeds."""
    folder = tmp_path_factory.mktemp("reports")
    tokenizer = stored_run(folder / RUN, 10)
    (folder / RUN / "trajectories/step_000007.jsonl").unlink()
    write_report(folder / "one.html", folder / RUN, tokenizer)
    low = [metrics_run(folder / f"low{seed}", seed, score) for seed, score in enumerate([0.2, 0.4, 0.3])]
    keys = {"loss.clip_high": 0.5, "model": MARKUP}
    high = [metrics_run(folder / f"high{seed}", seed, score, keys) for seed, score in enumerate([0.61, 0.8, 0.69])]
    report.main([*map(str, low + high), f"out={folder}/both.html"])
    return folder


@pytest.fixture
def page(browser, folder):
    with visiting(browser, (folder / "one.html").as_uri()) as opened:
        yield opened


@pytest.fixture(params=["file", "http"])
def address(request, folder):
    if request.param == "file":
        yield folder.as_uri()
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def values(figure):
    """The step that a chart points at, and then each line's cells without its name."""
    return [figure.locator(".at").text_content(), *figure.locator("td:not(:first-child)").all_text_contents()]


def spot(figure, across, down=0.5):
    """A point of the plot, by its shares of the width and the height."""
    figure.scroll_into_view_if_needed()
    box = figure.locator(".u-over").bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def picture(figure):
    return figure.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def shown(page):
    """The controls, the length of the list, and the start of the chosen rollout."""
    controls = [texts(page, f"#{name} option:checked")[0] for name in ("page", "group", "outcome")]
    return [*controls, len(texts(page, "#list tbody tr")), *texts(page, ".written")[:1], facts(page)["Reward"][:5]]


def test_a_curve_gives_its_values_and_can_be_smoothed_zoomed_and_found(page):
    accuracy = chart(page, "accuracy")
    assert values(accuracy) == ["step 10", "100.0%"]
    page.mouse.move(*spot(accuracy, 2 / 9))
    assert values(accuracy) == ["step 3", "9.0%"]
    assert values(chart(page, "reward/mine")) == ["step 3", "-3"] and values(chart(page, MARKUP)) == ["step 3", "3"]

    unsmoothed = picture(accuracy)
    page.locator("#smooth").press("ArrowRight")
    assert values(accuracy) == ["step 3", "9.0%", f"{(0.04 + 0.09 + 0.16) / 3:.1%}"] and picture(accuracy) != unsmoothed

    page.mouse.move(*spot(accuracy, 0.25))
    page.mouse.down()
    page.mouse.move(*spot(accuracy, 0.5), steps=3)
    page.mouse.up()
    page.wait_for_url("**/*zoom=3_6")  # and a drag is no click, which would add a step
    accuracy.press("End")
    assert values(accuracy)[0] == "step 6"
    page.click("#unzoom")

    page.fill("#metric", "GRAD")  # in a closed section, and without a finite value
    assert texts(page, "figure:visible") == ["grad_normNo values to show."]
    page.fill("#metric", "absent")
    assert page.is_visible("#no-metric")


def test_a_click_on_a_step_opens_its_rollouts_or_the_nearest(page):
    page.mouse.click(*spot(chart(page, "accuracy"), 2 / 9))
    assert shown(page)[:5] == ["step 3", "all", "all", 3, "In step 3"]
    assert page.locator("#question").bounding_box()["y"] < 400
    assert "Only 2 of the step's 8 groups" in page.text_content("#coverage")
    page.mouse.click(*spot(chart(page, "accuracy"), 6 / 9))
    assert shown(page)[0] == "step 6" and "Step 7 is not in this file" in page.text_content("#coverage")


def test_a_rollout_shows_its_turns_and_its_use_and_text_stays_text(page, folder):
    assert texts(page, ".trained") == ["In step 10", "é漢🙂 so"] and texts(page, ".observation") == [MARKUP]
    assert texts(page, "#question") == texts(page, "#prompt") == [f"Why? {MARKUP}"]
    assert (facts(page)["Model's answer"], facts(page)["True answer"]) == (MARKUP, f"Because {MARKUP}")
    assert texts(page, ".turn h3") == [
        "Turn 1 · reward -0.25 · mean advantage -0.50",
        "Observation",
        "Turn 2 · reward +1.25 · mean advantage +2.00",
    ]
    page.hover(".written span:has-text('🙂')")  # 4 bytes, each of them a token
    assert page.text_content("#token") == '"🙂": surprisal 1.00 · probability 0.37 · advantage +2.00'
    colours = "spans => new Set(spans.map(span => span.style.background.split(',')[0])).size"
    assert page.locator(".written span").evaluate_all(colours) == 2
    page.select_option("#colour", "surprisal")
    assert page.locator(".written span").evaluate_all(colours) == 1

    page.locator("#list tbody tr").nth(1).click()
    assert texts(page, "#response pre, .branch") == ["In step 10", "42", "branches off sample 0", MARKUP]
    assert facts(page)["Reward"] == "-1.40 (outcome -1.00, tool_bonus +0.10, overlong -0.50)"
    for group, outcome, count in [
        ("all", "cut short", 1),
        ("0", "no answer", 1),
        ("1", "right", 0),
        ("all", "trained on", 2),
    ]:
        page.select_option("#group", label=group)
        page.select_option("#outcome", outcome)
        assert len(texts(page, "#list tbody tr:visible")) == count and page.is_visible("#nothing") == (not count)
    page.select_option("#outcome", "all")
    page.fill("#text", "AND ON")
    assert texts(page, ".written") == ["and on"] and not texts(page, ".trained")
    assert page.text_content("#use").startswith("Skipped") and "skipped" in texts(page, "#list td")
    assert page.title() == str(folder / RUN) and not texts(page, "img, b")


def test_the_place_survives_a_reload_a_link_and_back(browser, address):
    with visiting(browser, f"{address}/one.html") as page:
        first = shown(page)
        page.select_option("#page", label="step 2")
        second = shown(page)
        page.select_option("#group", "0")
        page.locator("#list tbody tr").nth(1).click()
        page.locator("#smooth").press("ArrowRight")
        page.click("text=The update")
        chosen, link = shown(page), page.locator("#link").evaluate("link => link.href")
        assert first[0] == "step 10" and chosen == ["step 2", "0", "all", 2, "In step 2", "-1.40"]

        page.reload()
        assert shown(page) == chosen and page.text_content("#smooth-text") == "3 steps"
        assert chart(page, "grad_norm").is_visible()
        page.goto(f"{address}/both.html")
        page.go_back()
        assert shown(page) == chosen
        page.go_back()
        page.go_back()
        assert shown(page) == second
        page.go_back()
        assert shown(page) == first
        page.go_forward()
        assert shown(page) == second

    with visiting(browser, link) as page:
        assert shown(page) == chosen and page.locator("#question").bounding_box()["y"] < 400


def test_a_mistyped_link_still_opens(browser, folder):
    place = "#run=9&step=2&group=x&show=constructor&rollout=5.5&smooth=x&zoom=a_b&hide=7&colour=x&open=99"
    with visiting(browser, (folder / "one.html").as_uri() + place) as page:
        assert shown(page)[:4] == ["step 2", "all", "all", 3] and "5.5 is not among" in page.text_content("#coverage")


def test_the_keyboard_reads_a_curve_opens_a_step_and_keeps_a_rollout(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.focus("#metric")
    press("Tab", "Tab", "Home", "ArrowRight", "ArrowRight")
    assert values(chart(page, "accuracy")) == ["step 3", "9.0%"]
    press("Enter", "ArrowDown")
    chosen = shown(page)
    assert chosen == ["step 3", "all", "all", 3, "In step 3", "-1.40"]
    press("Tab")
    assert page.evaluate("document.activeElement.id") == "link" and shown(page) == chosen
    press("Tab", "Tab", "Tab", "ArrowRight")
    assert page.text_content("#token").startswith('"I": surprisal 0.25')
    press(*["Shift+Tab"] * 4, "End")
    assert texts(page, ".written") == ["and on"]


def test_a_comparison_says_what_differs_and_who_won_and_has_bands(browser, folder):
    with visiting(browser, (folder / "both.html").as_uri()) as page:
        assert texts(page, "h2")[:2] == ["What differs", "Who won"]
        differences = texts(page, "#differences td")
        assert differences[2:] == [MARKUP, "loss.clip_high (rl)", "0.28", "0.5"] and not texts(page, "img")
        assert texts(page, "#verdict strong") == [
            f"{folder}/high0 (3 seeds) wins on validation/test/avg@4, beyond noise."
        ]
        assert "+40.0% ± 2.5%" in page.text_content("#measures") and "80.0% ± 3.9%" in texts(page, "#scores td")

        validation = chart(page, "validation/test/avg@4")
        assert values(validation) == ["step 4", "30.0%", "20.0% to 40.0%", "70.0%", "61.0% to 80.0%"]
        accuracy = chart(page, "accuracy")
        both = picture(accuracy)
        translucent = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
            .filter((byte, place) => place % 4 === 3 && byte === 0x22).length"""
        assert accuracy.locator("canvas").evaluate(translucent) > 1000  # the bands' pixels
        page.locator("#settings input").first.uncheck()
        page.reload()
        assert values(validation) == ["step 4", "70.0%", "61.0% to 80.0%"] and picture(accuracy) != both


def test_a_click_in_a_comparison_opens_the_rollouts_of_the_nearest_line(browser, tmp_path):
    stored_run(tmp_path / "slow", 10)
    stored_run(tmp_path / "fast", 4)
    cold_start = metrics_run(tmp_path / "sft", 0, 0.9, job="sft")
    folders = {"slow": {0: [cold_start, tmp_path / "slow"]}, "fast": {0: [tmp_path / "fast"]}}
    write_comparison(tmp_path / "both.html", folders)
    with visiting(browser, (tmp_path / "both.html").as_uri()) as page:
        for height, name in [(0.1, "fast"), (0.9, "slow")]:
            page.mouse.click(*spot(chart(page, "accuracy"), 3 / 9, height))
            assert texts(page, "#run option:checked") == [str(tmp_path / name)] and shown(page)[0] == "step 4"
        assert values(chart(page, "accuracy")) == ["step 4", "16.0%", "100.0%"]  # SFT's steps are not among these
        # As messages too, an observation that comes as a user's message is not taken for the question.
        assert texts(page, "#question") == [f"Why? {MARKUP}"] and texts(page, ".observation") == [MARKUP]


def test_a_long_list_grows_on_demand(browser, tmp_path):
    stored_run(tmp_path / "run", 1)
    row = read_jsonl(tmp_path / "run/trajectories/step_000001.jsonl")[0]
    del row["advantage"]
    evaluation = metrics_run(tmp_path / "eval", 0, 0.5, job="eval")
    write_jsonl(evaluation / "trajectories.jsonl", [row | {"index": index} for index in range(450)])
    write_report(tmp_path / "long.html", evaluation)
    with visiting(browser, (tmp_path / "long.html").as_uri()) as page:
        page.click("text=List more of the other 250")
        assert page.locator("#list tbody tr").count() == 400
        page.locator("#list tbody tr").first.press("End")
        page.reload()
        assert facts(page)["Problem"] == "sums, row 449" and not page.is_visible("#more")


@pytest.mark.parametrize("name", ["one.html", "both.html"])
def test_a_narrow_window_redraws_the_charts_and_needs_no_sideways_scrolling(browser, folder, name):
    with visiting(browser, (folder / name).as_uri(), width=650) as page:
        page.set_viewport_size({"width": 400, "height": 800})
        page.wait_for_function("() => document.querySelector('canvas').width < 400")
        canvas = chart(page, "accuracy").locator("canvas")
        assert canvas.bounding_box()["width"] == canvas.evaluate("canvas => canvas.width") > 320  # text is not scaled
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.locator(".wide, #list").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")


def in_sight(page, selector):
    """Waits until the element begins inside the window, and gives whether all of its width does."""
    top = f"document.querySelector('{selector}').getBoundingClientRect().top"
    page.wait_for_function(f"() => -1 <= {top} && {top} < innerHeight - 50")
    return page.locator(selector).first.evaluate("element => element.getBoundingClientRect().right <= innerWidth")


def test_a_click_opens_the_step_in_the_caption_even_if_the_pointer_slips(browser, tmp_path):
    stored_run(tmp_path / "run", 200)  # fewer than two pixels for a step
    write_report(tmp_path / "one.html", tmp_path / "run")
    with visiting(browser, (tmp_path / "one.html").as_uri()) as page:
        accuracy = chart(page, "accuracy")
        for across, slip in [(0.1, 0), (0.213, 0), (0.337, 1), (0.452, -1), (0.571, 3), (0.694, 0), (0.818, -3)]:
            x, y = spot(accuracy, across)
            page.mouse.move(x, y)
            caption = values(accuracy)[0]
            page.mouse.down()
            page.mouse.move(x + slip, y + slip)
            page.mouse.up()
            assert shown(page)[0] == caption and "zoom" not in page.url


def test_a_click_on_a_validation_curve_says_that_it_opens_training_rollouts(browser, tmp_path):
    stored_run(tmp_path / "run", 3)
    rows = [{"step": step, "accuracy": 0.5, "validation/test/avg@1": step / 4} for step in (1, 2, 3)]
    rows[-1] |= {"validation/test/outcomes/right": 0.75, "validation/test/outcomes/cut_short": 0.25, "tied_groups": 1}
    write_jsonl(tmp_path / "run/metrics.jsonl", rows)
    write_report(tmp_path / "one.html", tmp_path / "run")
    with visiting(browser, (tmp_path / "one.html").as_uri()) as page:
        assert texts(page, "#outcomes a")[:2] == ["right 75.0%", "cut short 25.0%"]
        assert "In 1 of 3 steps there was nothing to learn" in page.text_content("#outcomes")
        for title, is_said in [("validation/test/avg@1", True), ("accuracy", False)]:
            page.mouse.click(*spot(chart(page, title), 0.5))
            assert shown(page)[0] == "step 2" and page.is_visible("text=these are the training") == is_said


def test_an_outcome_of_training_leads_to_a_step_that_has_it_and_keeps_its_colour(browser, tmp_path):
    stored_run(tmp_path / "run", 3)
    last = tmp_path / "run/trajectories/step_000003.jsonl"
    last.write_text(last.read_text().splitlines()[0] + "\n")  # only the right one
    shares = {"outcomes/right": 0.5, "outcomes/cut_short": 0.5}
    write_jsonl(tmp_path / "run/metrics.jsonl", [{"step": step} | shares for step in (1, 2, 3)])
    write_report(tmp_path / "one.html", tmp_path / "run")
    with visiting(browser, (tmp_path / "one.html").as_uri()) as page:
        in_bar = page.locator("#outcomes a[data-outcome=right], #outcomes a[data-outcome=cut_short]")
        colours = in_bar.evaluate_all("links => links.map(link => getComputedStyle(link).color)")
        swatches = chart(page, "outcomes").locator(".swatch")
        assert swatches.evaluate_all("all => all.map(one => one.style.backgroundColor)") == colours
        in_bar.last.click()
        assert shown(page)[0] == "step 2" and texts(page, "#list td[data-outcome]") == ["cut short"]


def test_what_differs_shows_the_value_in_effect_and_never_null(browser, tmp_path):
    usual = metrics_run(tmp_path / "a", 0, 0.5, {"rollout.max_response_tokens": 500})
    unshaped = metrics_run(tmp_path / "b", 0, 0.5, {"rollout.max_response_tokens": 500, "reward.overlong_buffer": 0})
    write_comparison(tmp_path / "both.html", {"a": {0: [usual]}, "b": {0: [unshaped]}})
    with visiting(browser, (tmp_path / "both.html").as_uri()) as page:
        assert texts(page, "#differences td") == ["reward.overlong_buffer (rl)", "100", "0"]


def test_a_link_into_a_comparison_holds_when_seeds_and_settings_are_added(browser, tmp_path):
    for name, seed, clip in [("a0", 0, 0.2), ("a1", 1, 0.2), ("b0", 0, 0.3), ("b1", 1, 0.3), ("c0", 0, 0.4)]:
        stored_run(tmp_path / name, 2, {"seed": seed, "loss.clip_high": clip})
    folders = {name: {0: [tmp_path / f"{name}0"]} for name in "ab"}
    write_comparison(tmp_path / "both.html", folders)
    with visiting(browser, (tmp_path / "both.html").as_uri()) as page:
        first = page.locator("#link").evaluate("link => link.href")
        page.select_option("#run", label=str(tmp_path / "b0"))
        page.get_by_label("a", exact=True).uncheck()
        second = page.locator("#link").evaluate("link => link.href")

    more = {f"{name} (2 seeds)": {seed: [tmp_path / f"{name}{seed}"] for seed in (0, 1)} for name in "ab"}
    write_comparison(tmp_path / "both.html", {"c": {0: [tmp_path / "c0"]}} | more)
    for link, name in [(first, "a0"), (second, "b0")]:
        with visiting(browser, link) as page:
            assert texts(page, "#run option:checked") == [str(tmp_path / name)]
            assert texts(page, "#settings label:has(:not(:checked):is(input))") == [" a (2 seeds)"] * (name == "b0")
    write_comparison(tmp_path / "both.html", {"c": {0: [tmp_path / "c0"]}, "a": folders["a"]})
    with visiting(browser, second) as page:
        assert "b0 is not in this file" in page.text_content("#coverage")


def test_back_returns_to_each_rollout_that_was_being_read(page):
    page.locator("#list tbody tr").first.click()
    read = [shown(page)]
    for _ in range(2):
        page.keyboard.press("ArrowDown")
        read.append(shown(page))
    page.locator("#text").press_sequentially("In step")
    page.mouse.click(*spot(chart(page, "accuracy"), 0))
    page.go_back()
    assert in_sight(page, "#question")
    for expected in reversed(read):
        page.go_back()
        assert shown(page) == expected


@pytest.mark.parametrize("width", [1280, 400])
def test_a_link_that_is_pasted_into_an_open_report_scrolls_to_its_rollout(browser, folder, width):
    address = (folder / "one.html").as_uri()
    with visiting(browser, address, width) as page:
        for _ in range(2):  # the second time, the address does not even change
            page.evaluate("scrollTo(0, 0)")
            page.evaluate("address => { location.href = address }", address + "#step=2&rollout=1.0")
            assert in_sight(page, "#question") and texts(page, ".written") == ["and on"]


def test_one_measure_and_its_interval_are_written_alike_everywhere(browser, tmp_path):
    runs = [metrics_run(tmp_path / name, 0, score, {"model": name}) for name, score in [("a", 0.6012), ("b", 0.58)]]
    report.main([*map(str, runs), f"out={tmp_path}/both.html"])
    with visiting(browser, (tmp_path / "both.html").as_uri(), width=400) as page:
        for table in ("#scores", "#measures"):
            assert {"60.1% ± 3.9%", "58.0% ± 3.9%"} <= set(texts(page, f"{table} td"))  # 1.96 standard errors of 2%
        assert values(chart(page, "validation/test/avg@4")) == ["step 4", "60.1%", "58.0%"]
        rights = page.locator(".wide td").evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
        assert 300 < max(rights) <= 400


def test_an_evaluation_names_its_model_and_says_why_its_rollouts_fail(browser, tmp_path):
    tokenizer, program = tiny_tokenizer(), f"if True:\n    print('{MARKUP}')"
    rollouts = [rollout(tokenizer, ["", f"She has 18. {MARKUP}"], ["Error"]) for _ in range(5)]
    rollouts[0].messages[1]["tool_calls"] = [{"function": {"name": "run", "arguments": {"code": program, "n": [1]}}}]
    rollouts[0].tool_calls, rollouts[0].tool_errors = 1, [f"Traceback\nNameError: {MARKUP}"]
    rollouts[3].grade = Grade("17", False, -1.0, reason=MARKUP)
    rollouts[4].grade = Grade("18", True, 1.0)
    evaluation = metrics_run(tmp_path / "eval", 0, 0.2, {"model": "some/model"}, job="eval")
    rows = [one.row() | {"index": index, "truth": "18"} for index, one in enumerate(rollouts)]
    write_jsonl(evaluation / "trajectories.jsonl", rows)
    write_report(tmp_path / "one.html", evaluation)
    with visiting(browser, (tmp_path / "one.html").as_uri()) as page:
        assert page.title() == page.text_content("h1") == f"{evaluation}: an evaluation of some/model"
        assert texts(page, "#outcomes a") == ["right 20.0%", "wrong 20.0%", "no answer 60.0%"]
        assert in_sight(page, ".advice") and "grader.last_number=true" in page.text_content(".advice")
        assert texts(page, ".counts code") == [f"NameError: {MARKUP}", MARKUP]
        assert texts(page, "#response code") == [program, "[1]"]

        page.click("text=wrong 20.0%")
        assert in_sight(page, "#list") and texts(page, "#list td")[:5] == ["3", "0", "wrong", "17", "18"]
        assert facts(page)["Reason"] == MARKUP
        for show, problems in [("no answer", "012"), ("with a tool error", "0"), (f"reason: {MARKUP[:80]}", "3")]:
            page.select_option("#outcome", show)
            assert texts(page, "#list td:first-child") == list(problems)
        assert not texts(page, "img")


@pytest.mark.parametrize("as_tokens", [True, False])
def test_an_episode_shows_its_sequences_and_where_and_why_each_began(browser, tmp_path, as_tokens):
    tokenizer = stored_run(tmp_path / "run", 1)
    episode = rollout(tokenizer, ["one", "two", "three"], ["a", "b"], advantage=0.5)
    first, second = rollout(tokenizer, ["one", "two"], ["a"]), rollout(tokenizer, ["three"])
    episode.sequences = [
        TokenSequence(**vars(first), role="solver"),
        TokenSequence(**vars(second), role="solver", reason=f"message 2 was changed to {MARKUP}", first_turn=2),
    ]
    write_jsonl(tmp_path / "run/trajectories/step_000001.jsonl", rollout_rows([[episode]]))
    write_report(tmp_path / "one.html", tmp_path / "run", tokenizer if as_tokens else None)
    with visiting(browser, (tmp_path / "one.html").as_uri()) as page:
        assert len(texts(page, "#list tbody tr")) == 1 and texts(page, ".trained") == ["one", "two", "three"]
        assert texts(page, ".split strong") == ["Sequence 1 of 2 · role solver", "Sequence 2 of 2 · role solver"]
        assert f"began at turn 3 of the episode: message 2 was changed to {MARKUP}" in texts(page, ".split")[1]
        assert all(f"Why? {MARKUP}" in prompt for prompt in texts(page, ".split pre"))
