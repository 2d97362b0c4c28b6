"""How soon the explorer shows a new prompt, beside `predict` on the same prompts.

    python benchmarks/explorer.py [--model gpt2] [--tokens 30] [--rounds 30]

An update is timed inside Chromium, from the input event to the end of the first frame that shows the answer.
"""

import argparse
import random
import shutil
import time
from statistics import median, quantiles

from playwright.sync_api import sync_playwright
from servers import glassgpt_server

import glassgpt

WORDS = "the of and to in that was for on with as it by at from his they be one had not but what all were when we"
UPDATE = """async (text) => {
  const box = document.querySelector("#prompt"), panel = document.querySelector(".panel"), began = performance.now();
  box.value = text;
  box.dispatchEvent(new Event("input"));
  await new Promise((done) => {
    new MutationObserver(() => panel.ariaBusy === "false" && done()).observe(panel, { attributes: true });
  });
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - began;
}"""


def milliseconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()

    lm, words, predicts, updates = glassgpt.load(options.model), random.Random(0), [], []
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with glassgpt_server(options.model) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1440, "height": 2100})  # every card is on screen
        page.goto(f"http://127.0.0.1:{server.port}/")
        page.wait_for_selector(".chip")
        for _ in range(options.rounds + 1):
            # A new prompt each time, so that neither side finds it in its cache.
            prompt = " ".join(words.choices(WORDS.split(), k=options.tokens))
            time.sleep(0.25)  # lets the browser finish moving the bars
            predicts.append(milliseconds(lm.predict, prompt))
            time.sleep(0.05)
            updates.append(page.evaluate(UPDATE, prompt))
            assert page.locator(".chip").count() == len(lm.encode(prompt))

    for name, times in {"predict": predicts[1:], "page update": updates[1:]}.items():
        print(f"{name}: median {median(times):.1f} ms, 90th percentile {quantiles(times, n=10)[-1]:.1f} ms")
    print(f"twice predict plus 50 ms: {2 * median(predicts[1:]) + 50:.1f} ms")


if __name__ == "__main__":
    main()
