import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

import glassgpt

ROOT = Path(__file__).parents[2]
ADDRESS = "http://127.0.0.1:8000"


class Reader:
    """Follows a page: saves its files, runs its commands and code, and checks the output that it shows."""

    def __init__(self, cli, capsys):
        self.cli, self.capsys = cli, capsys
        self.names, self.outcomes, self.checked, self.server = {}, [], 0, None

    def follow(self, page, swaps=()):
        """swaps: (old, new) pairs that make the page's models and jobs small."""
        self.text = (ROOT / page).read_text("utf-8")
        for old, new in swaps:
            assert old in self.text
            self.text = self.text.replace(old, str(new))
        # Fenced blocks, and commands in the last cell of a table's row.
        for found in re.finditer(r"^```(\w+)\n(.*?)^```|`(glassgpt [^`]+)` \|$", self.text, re.M | re.S):
            kind, body = ("sh", found[3]) if found[3] else found.group(1, 2)
            if kind in ("csv", "tsv", "jsonl"):
                name = re.findall(rf"`(\w+\.{kind})`", self.text[: found.start()])[-1]
                Path(name).write_text(body, "utf-8-sig", newline="\r\n")
            elif kind in ("sh", "bash"):
                for line in re.findall("^glassgpt (.*)", body, re.M):
                    self.run(line)
            elif kind == "console":
                for line, rest in re.findall(r"^\$ glassgpt (.*)\n((?:[^$].*\n)*)", body, re.M):
                    typed = "".join(re.findall("^> (.*\n)", rest, re.M))
                    self.check(self.run(line, typed), re.sub("(?m)^> .*\n", "", rest))
            elif kind == "python":
                exec(body.replace(ADDRESS, self.server.url) if ADDRESS in body else body, self.names)
                self.printed = self.capsys.readouterr().out
            elif kind == "text":
                self.check(self.printed, body)

    def run(self, line, typed="Hello\n"):
        serves = line.startswith("serve")
        outcome = self.cli(*shlex.split(line), *["--port", 0] * serves, stdin=typed.encode())
        assert outcome.status == 0 and (outcome.out or serves or "--out" in line), (line, outcome.err)
        self.outcomes.append(outcome)
        return outcome.out

    def check(self, printed, shown):
        assert printed.split() == shown.split()
        self.checked += 1


@pytest.fixture
def reader(cli, capsys, gpt2, tmp_path, monkeypatch):
    reader, load = Reader(cli, capsys), glassgpt.load

    def load_quickly(source, **options):
        """Without drafts the text is the same, and nothing has to be calibrated."""
        if source == "gpt2" and not options.get("context"):
            return gpt2
        return load(source, **options | {"drafts": False})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(glassgpt, "load", load_quickly)
    return reader


@pytest.fixture
def serving(reader, monkeypatch):
    """Has `glassgpt serve` go to the background, as `reader.server`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:

        def start(server, sockets):
            reader.server = server
            server.start()
            stack.callback(server.stop)

        monkeypatch.setattr("glassgpt.server.serving.Server.run", start)
        yield
