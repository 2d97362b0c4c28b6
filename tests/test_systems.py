"""What differs between systems, through real processes, pipes and sockets. tools/test_on.sh runs it on others."""

import shutil
import socket
import subprocess
import sys

import pytest

from glassgpt import GlassGPTError

GLASSGPT = [sys.executable, "-m", "glassgpt"]


def test_output_has_the_same_bytes_on_every_system_and_under_any_name(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "Zoë's 模型")
    (folder / "é.jsonl").write_bytes('{"text": "café\\nau lait"}'.encode())
    command = [*GLASSGPT, "score", "-m", folder, "-f", folder / "é.jsonl", "--by", "text", "--format", "csv"]
    piped = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run([*command, "--out", folder / "結果.csv"], check=True)
    for written in piped, (folder / "結果.csv").read_bytes():
        assert '"café\nau lait"'.encode() in written and b"\r" not in written


def test_a_busy_port_is_explained_in_the_systems_words():
    from glassgpt.server.serving import listen
    from glassgpt.server.settings import Settings

    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as second:
        with pytest.raises(OSError) as theirs:
            second.bind(taken.getsockname())
        with pytest.raises(GlassGPTError) as ours:
            listen(Settings(port=taken.getsockname()[1]))
    assert f"({theirs.value.strerror});" in str(ours.value)
