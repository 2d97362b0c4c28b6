import pytest


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("classify hi -m ./a --model=./b", "--model"),
        ("summary -m ./a -m ./b", "--model"),
        ("chat -m ./a -m ./b", "--model"),
        ("train a.txt --from ./a --from ./b", "--from"),
        ("score -f a.csv --field a --field b", "--field"),
        ("eval cloze a.csv --field a --field b", "--field"),
        ("generate hi -m ./a --system a --system b", "--system"),
    ],
)
def test_a_second_input_never_replaces_the_first(cli, line, flag):
    status, _, err = cli(*line.split())
    assert (status, err) == (2, f"error: {flag} is given 2 times, and this command takes only one (see --help)\n")


def test_a_later_number_overrides_an_earlier_one(cli, tiny_folder):
    common = "predict", "hi", "-m", tiny_folder
    assert cli(*common, "--top", 9, "--top", 2) == cli(*common, "--top", 2) != cli(*common, "--top", 9)
