"""Turns a caption into the token ids that Wan was trained on."""

import html
from typing import Any

import ftfy

# transformers' T5 tokenizer gives unknown characters this id, whatever the vocabulary. In UMT5's
# it is `<s>`.
_T5_UNKNOWN_ID = 2


class Umt5Tokenizer:
    def __init__(self, loaded: Any) -> None:  # noqa: ANN401 (transformers' classes are untyped)
        self._loaded = loaded

    def ids(self, caption: str, limit: int | None = None) -> list[int]:
        """Ends with `</s>`, also when cut to `limit`."""
        cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())
        tokens = self._loaded(
            cleaned,
            max_length=limit,
            truncation=limit is not None,
            return_offsets_mapping=True,
            verbose=False,
        )
        spelling = self._loaded.convert_ids_to_tokens(_T5_UNKNOWN_ID)
        return [
            self._loaded.unk_token_id
            if number == _T5_UNKNOWN_ID and cleaned[start:end] != spelling
            else number
            for number, (start, end) in zip(tokens.input_ids, tokens.offset_mapping, strict=True)
        ]
