import json
import os
import select
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from chatting import conversation, save_chat_model, worded

import glassgpt
from glassgpt.checkpoint import hf
from glassgpt.cli.chat import Conversation
from glassgpt.decoding.sampling import Sampling

GREEDY = "--temperature", 0, "--max-tokens", 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


def reply(lm, *texts, system=None):
    return lm.generate(worded(*texts, system=system), 5, temperature=0).text


def test_each_line_of_a_pipe_is_a_turn(cli, tiny, folder):
    typed = b"Hi\r\n\r\nMore\\\r\nlines\n/clear\nAgain\n/exit\nnever"
    rows = cli("chat", "-m", folder, "--system", "S", *GREEDY, "--json", stdin=typed).out.splitlines()
    first = reply(tiny, "Hi", system="S")
    expected = [first, reply(tiny, "Hi", first, "More\nlines", system="S"), reply(tiny, "Again", system="S")]
    assert [json.loads(row)["text"] for row in rows] == expected


def test_earlier_turns_are_not_read_again(folder):
    lm = glassgpt.load(folder)
    chat = Conversation(lm, Sampling(4, seed=1, ignore_eos=True, logit_bias={70: -100}), "Be brief")
    for message in "one", "two", "three":
        chat.answer(message, show=False, stoppable=False)
    whole = lm.encode([{"role": "system", "content": "Be brief"}, *chat.turns[:-1]])
    assert lm.scheduler.tokens_read == len(whole) + 3


def test_a_full_context_forgets_whole_turns_and_keeps_the_system_prompt(cli, tiny, folder):
    messages = [letter * 15 for letter in "abc"]
    _, out, err = cli("chat", "-m", folder, "--system", "S", *GREEDY, "--json", stdin="\n".join(messages).encode())
    assert "are forgotten" in err
    assert json.loads(out.splitlines()[-1])["text"] == reply(tiny, messages[-1], system="S")
    assert "shorten it" in cli("chat", "-m", folder, stdin=b"a" * 64).err


def test_a_model_without_a_template(cli, tiny_folder):
    assert "no chat template" in cli("chat", "-m", tiny_folder, stdin=b"Hi").err


def test_generate_and_predict_word_a_message_or_hint_at_it(cli, tiny, folder):
    assert cli("generate", "Hi", "-m", folder, *GREEDY, "--instruct") == (0, reply(tiny, "Hi") + "\n", "")
    assert cli("generate", "Hi", "-m", folder, *GREEDY, "--system", "S").out == reply(tiny, "Hi", system="S") + "\n"
    assert "add --instruct" in cli("generate", "Hi", "-m", folder, *GREEDY).err
    best = json.loads(cli("predict", "Hi", "-m", folder, "--instruct", "--json").out)["top"][0]
    assert best["probability"] == pytest.approx(tiny.predict(worded("Hi")).top[0].probability)


def test_rows_may_hold_conversations_or_an_instruction_and_its_input(cli, tiny, folder, tmp_path):
    rows = [{"messages": conversation("Hi", "Yo", "Bye")}, {"instruction": "Add", "input": "1 2"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, out, err = cli("generate", "-f", tmp_path / "rows.jsonl", "-m", folder, *GREEDY, "--instruct", "--json")
    texts = [json.loads(line)["text"] for line in out.splitlines()]
    assert (texts, err) == ([reply(tiny, "Hi", "Yo", "Bye"), reply(tiny, "Add\n\n1 2")], "")


def test_messages_are_spelled_as_for_training_and_are_never_ids(cli, tiny, folder):
    common = "generate", "-f", "-", "-m", folder, *GREEDY, "--json"
    turns = [{"Role": "User ", "Content": "Hi"}, {"from": "gpt", "value": "Yo"}, {"from": "human", "value": "Bye"}]
    out = cli(*common, stdin=json.dumps({"messages": turns}).encode()).out
    assert json.loads(out)["text"] == reply(tiny, "Hi", "Yo", "Bye")
    for wrong in b"[]", b"[1, 2]":
        assert "line 1: messages must be a list such as" in cli(*common, stdin=b'{"messages": %s}' % wrong).err


def test_an_input_beside_messages_is_named(cli, folder):
    row = json.dumps({"messages": conversation("Hi"), "input": "1 2"}).encode()
    assert "without 'input'" in cli("generate", "-f", "-", "-m", folder, *GREEDY, "--instruct", stdin=row).err


def test_a_stored_instruction_format_words_the_input_too(cli, tiny, tmp_path):
    template = {"instruction": "Q {instruction} A", "instruction_with_input": "Q {instruction} I {input} A"}
    hf.write(replace(tiny.checkpoint, template=template), tmp_path / "tuned")
    (tmp_path / "rows.csv").write_text("instruction,input\nAdd,1 2\nGreet,\n")
    out = cli("generate", "-f", tmp_path / "rows.csv", "-m", tmp_path / "tuned", *GREEDY, "--instruct", "--json").out
    expected = tiny.generate_batch(["Q Add I 1 2 A", "Q Greet A"], 5, temperature=0)
    assert [json.loads(line)["ids"] for line in out.splitlines()] == [one.ids for one in expected]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_at_a_terminal_lines_can_be_edited_and_ctrl_c_stops_only_the_answer(folder):
    # Each piece of the first answer waits for a signal, so that the test does not race the model.
    script = """if True:
        import signal, time
        from glassgpt.cli import chat, main, terminal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        answer, write = chat.Conversation.answer, terminal.write
        def hold(text):
            terminal.write = write
            write("HELD")
            while True:
                time.sleep(0.05)
        def watched(self, message, **options):
            print("GOT", message, len(self.turns))
            terminal.write = write if self.turns else hold
            return answer(self, message, **options)
        chat.Conversation.answer = watched
        main()
    """
    ours, theirs = os.openpty()

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 600)[0], seen
            seen += os.read(ours, 1)

    command = [sys.executable, "-c", script, "chat", "-m", folder, "--max-tokens", "3", "--ignore-eos"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    try:
        read_until(b"> ")
        os.write(ours, b"ello\x01H\n")  # Ctrl-A goes to the start of the line
        read_until(b"GOT Hello 0")
        read_until(b"HELD")
        process.send_signal(signal.SIGINT)
        read_until(b"> ")
        os.write(ours, b"#\n")  # not in the model's alphabet
        read_until(b"error: ")
        read_until(b"> ")
        os.write(ours, b"More\n")
        read_until(b"GOT More 2")
        read_until(b"> ")
        os.write(ours, b"\x04")
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(ours)
