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
        ("score hi -o a.csv --out b.csv", "--out"),
        ("predict hi --top 9 --top 2", "--top"),
    ],
)
def test_a_second_value_never_replaces_the_first(cli, line, flag):
    status, _, err = cli(*line.split())
    assert (status, err) == (2, f"error: {flag} is given 2 times, and this command takes only one (see --help)\n")
