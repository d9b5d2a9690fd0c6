"""A script that marks tokens of a GGUF file as text, in place: `gguf_tokens.py LLAMA_CPP_FOLDER FILE ID...`.

It is a process of its own since it borrows the `gguf` package from llama.cpp's source, as the converter does.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder, file, *ids = sys.argv[1:]
    sys.path.insert(0, str(Path(folder, "gguf-py")))
    import gguf

    reader = gguf.GGUFReader(file, "r+")
    types = reader.fields[gguf.Keys.Tokenizer.TOKEN_TYPE]
    for token in ids:
        types.parts[types.data[int(token)]][0] = gguf.TokenType.USER_DEFINED
    reader.data.flush()
