"""`sash embed`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sash.cli import arguments, terminal
from sash.cli.flags import Given, with_flags
from sash.engine.config import ENCODER_OPTIONS, EngineConfig
from sash.errors import SashError


def _output_path(text: str) -> Path:
    """Checked before the work, which may be long."""
    path = Path(text).expanduser()
    if path.suffix not in (".jsonl", ".npy"):
        raise BadParameter("the name must end in .jsonl or .npy")
    if not path.parent.is_dir():
        raise BadParameter(f"there is no folder {path.parent}")
    return path


@with_flags("engine", EngineConfig, only=ENCODER_OPTIONS)
def embed(
    model: arguments.Model,
    files: Annotated[list[str], Argument(help="UTF-8 texts; - is standard input.")],
    lines: Annotated[
        bool, Option("--lines", help="Each line that is not blank is a text.")
    ] = False,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            parser=_output_path,
            metavar="PATH",
            help="A .npy or .jsonl file. By default, lines of JSON are printed.",
        ),
    ] = None,
    prompt_name: Annotated[str | None, Option(help="One of the model's, as document.")] = None,
    dimensions: Annotated[int | None, Option(help="Shorten each vector, and normalise it.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut texts that are too long.")] = False,
    *,
    engine: Given,
) -> None:
    """Write a vector for each file, or for each line."""
    if files.count("-") > 1:
        raise SashError("standard input can be read only once")
    if output and output.exists() and any(Path(f).resolve() == output.resolve() for f in files):
        raise SashError(f"{output} is one of the texts; give another --output")
    places, texts = list[dict[str, object]](), list[str]()
    for file in files:
        text = arguments.read_text(file)
        for number, part in enumerate(text.split("\n") if lines else [text], 1):
            if part.strip() or not lines:
                places.append({"file": file} | ({"line": number} if lines else {}))
                texts.append(part)

    import numpy as np

    from sash.encoder import Encoder
    from sash.files.atomic import replacing

    with terminal.loading_bar():
        encoder = Encoder(model, **engine)
    terminal.print_lossy(encoder.spec.lossy)
    names = [":".join(map(str, place.values())) for place in places]
    with terminal.counting_bar("texts", 0, len(texts)) as show:
        vectors = encoder.embed(
            texts, prompt_name, dimensions, truncate, lambda done, _: show(done), names=names
        )
    rows = (
        f"{json.dumps(place | {'embedding': vector.tolist()})}\n"
        for place, vector in zip(places, vectors, strict=True)
    )
    if output is None:
        sys.stdout.writelines(rows)
        return
    try:
        with replacing(output) as partial, partial.open("wb") as out:
            if output.suffix == ".npy":
                np.save(out, vectors)
            else:
                out.writelines(map(str.encode, rows))
    except OSError as error:
        raise SashError(f"cannot write {output}: {error.strerror or error}") from error
    terminal.console.print(f"{len(texts):,} vectors of {vectors.shape[1]:,} are in {output}")
