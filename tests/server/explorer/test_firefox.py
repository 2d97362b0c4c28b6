"""The main path, in a stock Firefox. Playwright needs a build of its own, so this speaks Firefox's Marionette."""

import json
import socket
import subprocess

import numpy as np
import pytest


class Marionette:
    """Each message is its length, a colon, and JSON."""

    def __init__(self, stream):
        self.stream = stream
        self.receive()  # the greeting
        self.call("NewSession")
        self.call("SetTimeouts", implicit=180_000)  # how long to wait for an element

    def receive(self):
        length = b""
        while not length.endswith(b":"):
            length += self.stream.read(1) or pytest.fail("Firefox hung up")
        return json.loads(self.stream.read(int(length[:-1])))

    def call(self, command, **arguments):
        message = json.dumps([0, 0, f"WebDriver:{command}", arguments]).encode()
        self.stream.write(b"%d:%b" % (len(message), message))
        self.stream.flush()
        _, _, error, result = self.receive()
        assert error is None, error
        return result.get("value") if isinstance(result, dict) else result

    def find(self, selector):
        [element] = self.call("FindElement", using="css selector", value=selector).values()
        return element

    def settle(self):
        self.find("#panels:has(.panel):not(:has([aria-busy=true]))")

    def click(self, selector):
        self.call("ElementClick", id=self.find(selector))
        self.settle()

    def type(self, selector, text):
        self.call("ElementSendKeys", id=self.find(selector), text=text)
        self.settle()

    def read(self, selector, name="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node[arguments[1]])"
        return self.call("ExecuteScript", script=script, args=[selector, name])

    def numbers(self, selector, name="textContent"):
        return [float(text.strip("<%").replace("−", "-")) for text in self.read(selector, name)]


@pytest.fixture
def firefox(find_browser, tiny_server, tmp_path):
    (tmp_path / "user.js").write_text('user_pref("marionette.port", 0);')  # any free one, which it then writes down
    command = [find_browser("firefox-esr", "firefox"), "--headless", "--marionette", "--profile", tmp_path]
    port = tmp_path / "MarionetteActivePort"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            tiny_server.until(lambda: port.exists() and port.read_text())
            with socket.create_connection(("127.0.0.1", int(port.read_text())), 300) as connection:
                yield Marionette(connection.makefile("rwb"))
        finally:
            process.terminate()


def test_type_click_continue_experiment_and_reload(firefox, tiny_server, tiny):
    firefox.call("Navigate", url=f"{tiny_server.url}/#text=")
    firefox.settle()
    firefox.type("#prompt", "The cat")
    top = tiny.predict("The cat").top
    assert firefox.numbers(".bars .value") == pytest.approx([100 * one.probability for one in top], abs=0.052)
    firefox.click(".bars button")
    ids = [*tiny.encode("The cat"), top[0].id]
    assert firefox.numbers(".chip small") == ids
    firefox.type("#temperature", "\ue011")  # the Home key
    firefox.click("#continue")
    assert "".join(firefox.read(".written")).replace("↵", "").startswith(tiny.generate(ids, temperature=0).text)

    firefox.click("option[value=adds]")
    firefox.click(".heads .cells i:last-child")
    firefox.click(".switch")
    firefox.type("[data-field=answer]", "x")
    firefox.type("[data-field=source]", "The dog")
    tiny_server.until(lambda: "source=The+dog" in firefox.call("GetCurrentURL"))
    firefox.call("Refresh")
    firefox.settle()
    seen = tiny.inspect(ids, off=[(1, 1)])
    assert firefox.numbers(".heads .cells i", "title") == pytest.approx(seen.attribution("x").heads.ravel(), abs=0.0052)
    assert firefox.numbers(".focus .value") == pytest.approx(100 * np.sort(seen.attention[1, 1, -1])[:-6:-1], abs=0.052)
    assert len(firefox.numbers(".patching .cells i", "title")) == 2 * len(ids)
    assert firefox.read("html", "scrollWidth") == firefox.read("html", "clientWidth")
