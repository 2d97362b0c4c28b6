import pytest

from glassgpt.scoring.joining import are_single_words, join_rows


@pytest.mark.parametrize(
    "text",
    [
        "If| you| were| to| journey",
        "The horse| raced past| the barn|, which| fell.",
        '"Hello,"| she| said.| "Who\'s| there?"',
        '"|Hello|,|"| she| said|.| "|Go|!|"',
        '"Hello| there|,|"| she| said',
        "She| said|,| \"|he| said| '|no|'|\"|.",
        "I| do|n't| know|;| it|'s| the| boys|'| (|old|)| toy|...",
        "'Tis| $|5| or| 10|%| -| .5| less",
        "“|Yes|,|”| «|oui|»| „|ja|“| ¿|Qué|?",
        "他|说|：|“|我|有|3|本|书|。|”",
        "これ|は|iPhone|です|。",
        "ฉัน|รัก|คุณ",
        'Well| .| .| .| after.| .| .| "so| .| ."',
        "나는| 학생이다|.",
        "Я| дома|.| यह| घर|।| هذا| بيت|؟",
    ],
)
def test_rows_are_joined_as_they_are_written(text):
    rows = [row.strip() for row in text.split("|")]
    joined, spans = join_rows(rows)
    assert joined == text.replace("|", "") and [joined[start:end] for start, end in spans] == rows


def test_a_rows_own_spaces_and_a_separator_are_respected():
    assert join_rows(["a", " b", "c\n", "", "d"])[0] == "a b c\nd"
    assert [join_rows(["", "a", ",", "我"], separator)[0] for separator in (" ", "")] == ["a , 我", "a,我"]


@pytest.mark.parametrize(
    ("rows", "field", "expected"),
    [
        (["If", "you"], "Word", True),
        (["Yes.", "No."], "text", False),
        (['"If', "you", "don't,", "यह", "我们", ".", ""], "text", True),
        (["我今天去了学校。"] * 9, "text", False),
        (["The horse", "raced", "past", "the barn", "fell."], "text", False),
    ],
)
def test_a_word_list_is_told_from_sentences(rows, field, expected):
    assert are_single_words(rows, field) is expected
