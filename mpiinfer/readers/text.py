"""A text file's bytes as UTF-8, whatever its compression and encoding."""

import codecs
import os
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa

from mpiinfer.errors import InputError
from mpiinfer.readers import COMPRESSIONS

_STEP_BYTES = 2**20


class TextFile(NamedTuple):
    path: Path
    encoding: str | None = None  # if it is not UTF-8

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self.path.suffix.lower())

    @property
    def is_sequential(self) -> bool:
        """Whether a place in the text can be reached only by decoding all that comes before."""
        return bool(self.compression or self.encoding)

    def open(self) -> "Text":
        return _DecodedText(self) if self.is_sequential else Text(self)


class Text:
    def __init__(self, source: TextFile) -> None:
        self._source, self._file = source, source.path.open("rb", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, place: int, size: int) -> bytes:
        """Fewer bytes only at the end. In a sequential file, `place` must never go back."""
        return os.pread(self._file.fileno(), size, place)


class _DecodedText(Text):
    def __init__(self, source: TextFile) -> None:
        super().__init__(source)
        self._stream = pa.input_stream(self._file, source.compression)
        self._decoder = source.encoding and codecs.getincrementaldecoder(source.encoding)()
        self._held, self._end = bytearray(), 0  # the latest bytes, and the place after them
        self._has_ended = False

    def read(self, place: int, size: int) -> bytes:
        while True:
            del self._held[: max(0, len(self._held) - self._end + place)]
            if self._has_ended or self._end >= place + size:
                return bytes(self._held[:size])
            self._held += (more := self._decode_more())
            self._end += len(more)

    def _decode_more(self) -> bytes:
        path, encoding = self._source
        try:
            more: bytes = self._stream.read(_STEP_BYTES)
            self._has_ended = not more
            if encoding and not self._end and more.startswith(codecs.BOM_UTF8):
                raise InputError(f"{path}: it starts with the mark of UTF-8; leave --encoding out")
            return self._decoder.decode(more, not more).encode() if self._decoder else more
        except UnicodeError as error:
            text, start = getattr(error, "object", ""), getattr(error, "start", 0)
            raise InputError(
                f"{path}: not {encoding} text, near {text[max(0, start - 20) : start + 20]!r}; "
                "name the file's own encoding with --encoding"
            ) from None
        except OSError as error:
            if error.errno:
                raise
            raise InputError(
                f"{path}: not a whole {self._source.compression} file ({error}); "
                "copy or compress it again"
            ) from None
