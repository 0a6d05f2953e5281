import string

import pytest
from transformers import AutoTokenizer, T5Tokenizer

from dsv.encoders.umt5_tokenizer import Umt5Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """With the special tokens in UMT5's order."""
    special = [(name, 0.0) for name in ("<pad>", "</s>", "<s>", "<unk>")]
    letters = [(letter, -1.0) for letter in "\u2581'\",&\u00e9" + string.ascii_letters]
    folder = tmp_path_factory.mktemp("tokenizer")
    T5Tokenizer([*special, *letters], extra_ids=0).save_pretrained(folder)
    return Umt5Tokenizer(AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("the cat\u2019s \u201cbed\u201d\uff0cat night", 'the cat\'s "bed",at night'),
        ("caf\u00c3\u00a9 &amp;amp;\n bar", "caf\u00e9 & bar"),
    ],
)
def test_captions_are_cleaned_as_wan_cleans_them(tokenizer, typed, plain):
    assert tokenizer.ids(typed) == tokenizer.ids(plain)
    assert len(tokenizer.ids(plain)) == len(plain) + 2


def test_an_unknown_character_gets_the_vocabularys_own_id(tokenizer):
    assert tokenizer.ids("\u732b") == [4, 3, 1]
    assert tokenizer.ids("<s>") == [4, 2, 1]


def test_a_cut_caption_still_ends(tokenizer):
    assert tokenizer.ids("abcdef", 4) == [*tokenizer.ids("ab")[:3], 1]
