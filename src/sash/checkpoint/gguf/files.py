"""Which GGUF file a model's name means: a path, `org/repo/file.gguf` or `org/repo:Q4_K_M`."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from sash.checkpoint.gguf.header import Header, NeedsMore, parse_header
from sash.checkpoint.gguf.kinds import other_kind, read_header
from sash.checkpoint.source import WEIGHTS, WEIGHTS_INDEX, Source
from sash.errors import SashError, prefixed_errors
from sash.files.mapped_file import stamp_of

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# What lies beside a model: image projectors, calibration data, drafters, bare vocabularies, and the
# attributes that macOS writes to other systems' disks.
_NOT_A_MODEL = re.compile(
    r"mmproj|imatrix\.gguf$|(^|/)((mtp|eagle3|dflash|dspark|ggml-vocab)-|\._)", re.IGNORECASE
)
_FIRST_BYTES = 1 << 20  # of a download, before a first try at its header
_UNSLOTH_MARK = "UD-"  # of its own mixtures, which it publishes beside the standard ones


def find_gguf(name: str, revision: str | None) -> tuple[Source, str] | None:
    """The file's place and its name there. None if the name means safetensors."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (these take any text)
    if os.path.isfile(path):  # noqa: PTH113
        return Source(path.parent, revision), path.name
    if os.path.isdir(path):  # noqa: PTH112
        has_safetensors = (path / WEIGHTS).exists() or (path / WEIGHTS_INDEX).exists()
        if not name or has_safetensors or not models_in(path):
            return None
        return _chosen(Source(name, revision), None)
    if tagged := re.fullmatch(r"(.+):([\w.-]+)", name):
        return _chosen(Source(tagged[1], revision), tagged[2])
    if name.lower().endswith(".gguf"):
        parts = name.split("/", 2)
        if len(parts) < 3 or not re.match(r"\w", name) or os.path.isdir(parts[0]):  # noqa: PTH112
            raise SashError(f"there is no file {name}")
        source, filename = Source("/".join(parts[:2]), revision), parts[2]
        cached = [folder for folder in source.cached_snapshots() if (folder / filename).is_file()]
        if cached:
            source.use_snapshot(cached[0])
        elif ".." in filename.split("/") or source.size_of(filename) is None:
            raise SashError(f"{source.name} has no file {filename}")
        return source, filename
    return _chosen(Source(name, revision), None) if name.lower().endswith("gguf") else None


def open_header(source: Source, filename: str) -> tuple[Header, Callable[[], Path]]:
    """Also returns a function that downloads the file, and checks that it has not changed."""
    path = source.folder / filename
    stamp, size = stamp_of(path) if path.is_file() else None, None
    with prefixed_errors(f"cannot load {filename}: "):
        if stamp:
            header = read_header(path)
        elif source.is_remote and (size := source.size_of(filename)) is not None:
            header = _remote_header(source, filename, size)
        else:
            raise SashError(f"this split of {source.name} is missing")

    def download() -> Path:
        path = source.find(filename)
        if not path or not (stamp_of(path) == stamp if stamp else path.stat().st_size == size):
            raise SashError(f"{filename} has changed since its header was read")
        return path

    return header, download


def _remote_header(source: Source, filename: str, size: int) -> Header:
    start, wanted = bytearray(), _FIRST_BYTES
    with closing(source.stream(filename)) as chunks:
        for chunk in chunks:
            start += chunk
            if len(start) >= min(wanted, size):
                try:
                    return parse_header(bytes(start), size)
                except NeedsMore:
                    wanted = 2 * len(start)
    raise SashError(f"the hub sent {len(start):,} of its {size:,} bytes")


def split_names(filename: str) -> list[str]:
    """Those of all the splits, given any one."""
    if not (found := _SPLIT.search(filename)) or not int(found[2]):
        return [filename]
    numbers = range(1, int(found[2]) + 1)
    return [_SPLIT.sub(f"-{number:05}-of-{found[2]}", filename) for number in numbers]


def models_in(folder: Path) -> list[str]:
    return _models(files_in(folder))


def _chosen(source: Source, tag: str | None) -> tuple[Source, str]:
    for snapshot in source.cached_snapshots():
        if len(cached := _tagged(models_in(snapshot), tag)) == 1:
            standard = _standard_name(cached[0], tag)
            if standard == cached[0] or source.is_absent(standard, snapshot.name):
                source.use_snapshot(snapshot)
                return source, cached[0]
    listed = source.listing() if source.is_remote else files_in(source.folder)
    if listed is None:
        # Some mirrors cannot list a repository, but most files are named after theirs.
        for guess in _usual_names(source.name, tag) if tag else ():
            if source.size_of(guess) is not None:
                return source, guess
        raise SashError(
            f"the hub does not list the files of {source.name}"
            + (f", and has none under the usual names for {tag}" if tag else "")
            + f"; give one as {source.name}/FILE.gguf"
        )
    models = _models(listed)
    if len(matching := _tagged(models, tag)) > 1 and not source.is_remote:
        matching = [file for file in matching if _is_model(source.folder / file)] or matching
    if len(matching) == 1:
        if source.is_remote and (standard := _standard_name(matching[0], tag)) != matching[0]:
            source.size_of(matching[0])  # which settles the commit
            source.mark_absent(standard)
        return source, matching[0]
    if not models:
        raise SashError(f"{source.name} has no GGUF file of a model")
    problem = "several GGUF files" if matching else f"no quantisation {tag}"
    raise SashError(
        f"{source.name} has {problem}; add a colon and the end of one's name, or a slash and the "
        f"whole name: {', '.join(matching or models)}"
    )


def files_in(folder: Path) -> list[str]:
    """Large quantisations are kept a level down, each in a folder."""
    return [str(path.relative_to(folder)) for glob in ("*", "*/*") for path in folder.glob(glob)]


def _models(files: Iterable[str]) -> list[str]:
    models = (f for f in files if f.lower().endswith(".gguf") and not _NOT_A_MODEL.search(f))
    return sorted({split_names(file)[0] for file in models})


def _tagged(models: list[str], tag: str | None) -> list[str]:
    def ending(text: str) -> list[str]:
        pattern = re.compile(rf"(^|[-._/]){re.escape(text)}\.gguf$", re.IGNORECASE)
        return [file for file in models if pattern.search(_SPLIT.sub("", file))]

    if tag is None:
        return models
    return [file for file in ending(tag) if _standard_name(file, tag) == file] or ending(tag)


def _standard_name(file: str, tag: str | None) -> str:
    """The file that the tag means, if the repository has it."""
    mark = rf"(?<![a-z0-9]){_UNSLOTH_MARK}(?={re.escape(tag or '')})"
    return re.sub(mark, "", file, flags=re.IGNORECASE) if tag else file


def _is_model(path: Path) -> bool:
    """A damaged file counts as one, so that no other is run in its place."""
    with suppress(SashError):
        return other_kind(read_header(path)) is None
    return True


def _usual_names(repository: str, tag: str) -> list[str]:
    stem = re.sub(r"[-_.]?gguf$", "", repository.rpartition("/")[2], flags=re.IGNORECASE)
    names = [f"{stem}{mark}{spelt}.gguf" for spelt in (tag.upper(), tag.lower()) for mark in "-."]
    if stem.lower().endswith(tag.lower()):  # a repository for one quantisation
        names.append(f"{stem}.gguf")
    return list(dict.fromkeys([*names, names[0].lower()]))
