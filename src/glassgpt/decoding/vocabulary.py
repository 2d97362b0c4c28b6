"""Any of our tokenizers, as llguidance needs it.

llguidance reads the bytes of each token from a tokenizer.json, and tokenises forced text with it. So it gets a plain
byte-level one with the same ids, which adds no space, normalises nothing and has no special tokens. (It would also take
a Python callback, but Ctrl-C inside that is lost in a Rust panic.)
"""

import json
from typing import TYPE_CHECKING, Any

from glassgpt.tokenizer import BYTE_OF, Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def translate(tokenizer: Tokenizer) -> "LLTokenizer":
    """Its ids go on past the tokenizer's: the bytes that have no token of their own, and last a stand-in end token."""
    from llguidance import LLTokenizer

    original = json.loads(tokenizer.inner.to_str())
    model, names = original["model"], _name_tokens(tokenizer)
    splitter: Any = BYTE_LEVEL
    if tokenizer.byte_level and model["type"] == "BPE" and not model["end_of_word_suffix"]:
        # With the model's own merges, forced text gets the tokens that the model saw in training.
        ids = {name: token for token, name in enumerate(names)}
        merges = [pair for pair in model["merges"] if all(name in ids for name in (*pair, "".join(pair)))]
        model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": model["ignore_merges"]}
        own = json.dumps(original["pre_tokenizer"]).replace('"add_prefix_space": true', '"add_prefix_space": false')
        splitter = json.loads(own)
    else:
        model = {"type": "Unigram", "vocab": [(name, -1.0) for name in names]}  # the fewest tokens win
    plain = {"version": "1.0", "added_tokens": [], "pre_tokenizer": splitter, "decoder": BYTE_LEVEL, "model": model}
    return LLTokenizer(json.dumps(plain), eos_token=len(names) - 1)


def _name_tokens(tokenizer: Tokenizer) -> list[str]:
    """Each id's bytes, a character for each. A token that must never be written gets bytes that are not UTF-8."""
    added = tokenizer.inner.get_added_tokens_decoder()
    ids: dict[bytes, int] = {}
    # Where two tokens have the same bytes, a word piece wins over a byte fallback, and both over an added token.
    for token in sorted(range(tokenizer.size), key=lambda token: token not in added):
        if not (token in added and added[token].special) and (data := tokenizer.token_bytes(token)):
            ids[data] = token
    spellings = [b"\xfe\xfe%d" % token for token in range(tokenizer.size)]
    for data, token in ids.items():
        spellings[token] = data
    spellings += [data for byte in range(256) if (data := bytes([byte])) not in ids]
    spellings.append(b"\xfe\xfe")
    return [data.decode("latin-1").translate(CHARACTER_OF) for data in spellings]
