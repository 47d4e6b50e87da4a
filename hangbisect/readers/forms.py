"""The text formats that the readers recognise, and how to find them in a file's lines."""

import enum
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from hangbisect.readers import blas, command_line, miopen, printed
from hangbisect.readers.reader_types import GARBLED, Ending, Passage, Reading, Skipped

_LONGEST_PASSAGE = 2000
_MOST_CACHED = 20_000
# The directory of a second command that was logged onto the same line, as in `--flags 0./rocblas-bench`.
_PROGRAM_PATH = re.compile(r"\.?/[\w./-]*$")


class Kind(enum.IntEnum):
    """What a recognised text is. A line that matches several kinds counts as the first of them."""

    CALL = enum.auto()  # a call that a library logged
    UNREAD = enum.auto()  # recognised but not read: its sizes are not weights, or too few for a case
    LAYER = enum.auto()  # a layer of a printed module


@dataclass(frozen=True, eq=False)
class Form:
    kind: Kind
    mark: str  # a substring, by which other lines are skipped quickly
    start: re.Pattern[str]
    read: Callable[[Passage], Reading]  # a KeyError or a ValueError means that the text is garbled
    # Given the text so far and the next line, returns them joined if that line continues the text, else None.
    join: Callable[[str, str], str | None] = lambda text, line: None


def _call(
    mark: str, start: str, read: Callable[[Passage], Reading], join: Callable[[str, str], str | None]
) -> Form:
    return Form(Kind.CALL, mark, re.compile(start), read, join)


def _unread(mark: str, start: str, what: str, instead: str) -> Form:
    skipped = Skipped(f"is {what}, which is not read: {instead}")
    return Form(Kind.UNREAD, mark, re.compile(start), lambda _: skipped)


def _until(end: str) -> Callable[[str, str], str | None]:
    return lambda text, line: None if re.search(end, text) else text + line


def _rest_of_signature(text: str, line: str) -> str | None:
    return text + line if text[-1] in "0123456789_ldB" and re.match(r"[\dldB]*_[\d_ldB]*(,|$)|\d+,", line) else None


_BENCH = functools.partial(command_line.joined, blas.OPTIONS)
_DRIVER = functools.partial(command_line.joined, miopen.OPTIONS)
_GIVE_THE_MODEL = "give the output of print(model), or the model's file or folder"
_GIVE_A_LOG = "give a log made with ROCBLAS_LAYER=2 or HIPBLASLT_LOG_MASK=32, or run `hangbisect trace`"

FORMS = (
    _call("rocblas-bench", r"rocblas-bench(?!\S)", blas.read_command, _BENCH),
    _call("hipblaslt-bench", r"hipblaslt-bench(?!\S)", blas.read_command, _BENCH),
    _call(
        "MIOpenDriver",
        r"MIOpen(?:(?:\(\w+\))?: Command \[\w+\] \S*MIOpen)?Driver(?:\.exe)?(?!\S)",
        miopen.read_command,
        _DRIVER,
    ),
    _call(
        "function:",
        r"(?<!,- )(?<!PARAMS: - )\{ *(?:rocblas_function:|function: matmul)",
        blas.read_profile,
        _until("}"),
    ),
    _call(
        "TunableOp_", r"(?:Scaled)?Gemm(?:AndBias|StridedBatched)?TunableOp_", blas.read_tuned, _rest_of_signature
    ),
    _call("a_type:", r"\{ *(?:a:[^,]*, *)?a_type:", blas.read_tensile_error, _until("}")),
    _call("transpose_mat1", r"transpose_mat1", blas.read_error, _until("computeType")),
    _unread("rocblas_", r"\brocblas_\w+,", "rocBLAS's trace (ROCBLAS_LAYER=1)", "log with ROCBLAS_LAYER=2"),
    _unread("desc=[", r"Adesc=\[", "a BLASLt library's trace", _GIVE_A_LOG),
    _unread("transA,", r"transA,transB,", "a BLAS benchmark's table of results", "give its command line"),
    _unread("BLAS_STATUS_", r"BLAS_STATUS_\w+ when calling `", "a BLAS error with no sizes", _GIVE_A_LOG),
    _unread("miopen", r"miopenStatus_t miopen", "MIOpen's trace", "log with MIOPEN_ENABLE_LOGGING_CMD=1"),
    _unread("Layer (type", r"Layer \(type", "a summary by torchinfo, torchsummary or Keras", _GIVE_THE_MODEL),
    _unread("─", r"[├└]─ ?\w+(?: \(\w+\))?: \d+-\d+", "a summary by torchinfo", _GIVE_THE_MODEL),
    _unread("[-1, ", r"\w-\d+ +\[+-1, ", "a summary by torchsummary", _GIVE_THE_MODEL),
    _unread("(None, ", r"\w\) +[│(\[ ]*\(None, ", "a summary by Keras", _GIVE_THE_MODEL),
    _unread("llama_model_loader", r"llama_model_loader", "llama.cpp's log", "give the .gguf file"),
    _unread("Self CPU", r"Self CPU", "the profiler's table", "run the program under `hangbisect trace`"),
    _unread("aten::", r"aten::\w+ +\d[\d.]*%", "the profiler's table", "run the program under `hangbisect trace`"),
    _unread(
        '"', r'"(?:traceEvents|Input Dims)"', "the profiler's trace", "run the program under `hangbisect trace`"
    ),
    _unread('"', r'"(?:model_type|_class_name|architectures)" *:', "a model's configuration", _GIVE_THE_MODEL),
    Form(Kind.LAYER, "(", printed.START, printed.read_layer, printed.joined),
)


_ANY_MARK = re.compile("|".join(re.escape(form.mark) for form in FORMS))
_BY_KIND = [[form for form in FORMS if form.kind is kind] for kind in Kind]


class FoundPassage(msgspec.Struct, frozen=True):
    """A passage in a known format or, if `form` is None, a whole line that matched no format."""

    form: Form | None
    text: str
    ending: Ending
    column: int = 0  # where the first passage of its line starts

    def read(self) -> Reading:
        assert self.form
        return _read(self.form, self.text, self.ending)


@functools.lru_cache(maxsize=_MOST_CACHED)
def _read(form: Form, text: str, ending: Ending) -> Reading:
    try:
        return form.read(Passage(text, ending))
    except (KeyError, ValueError):
        return GARBLED


def find(lines: Iterable[tuple[int, str, Ending]]) -> Iterator[tuple[int, FoundPassage]]:
    """Yield each passage with the number of its first line. `lines` have a number, a text and an ending."""
    held: FoundPassage | None = None  # not yielded yet, since the next line may continue it
    held_number = 0
    for number, line, ending in lines:
        # Cached, since a log repeats the same few lines.
        earlier, last = (_cached_passages if len(line) <= _LONGEST_PASSAGE else _passages)(line, ending)
        if held and not last.form:
            if whole := _joined(held, line):
                held = replace(held, text=whole, ending=ending)
                continue
            if line.isdigit() and held.text[-1].isdigit():
                held = replace(held, ending=Ending.CUT)  # the line may be the end of a wrapped number
        if held:
            yield held_number, held
            held = None
        for found in earlier:
            yield number, found
        # If two writers share a line, the next line could continue either text, so it is joined to neither.
        if last.form and (not earlier or last.form.kind is Kind.LAYER):
            held, held_number = last, number
        else:
            yield number, last
    if held:
        yield held_number, held


def _passages(line: str, ending: Ending) -> tuple[list[FoundPassage], FoundPassage]:
    """Split a line into passages. Return the last apart from the others, since the next line may continue it."""
    starts = _starts(line)
    if not starts:
        return [], FoundPassage(None, line, ending)
    column, (start, form) = starts[0][0], starts[-1]
    last = FoundPassage(form, line[start : start + _LONGEST_PASSAGE], ending, column)
    earlier = [
        FoundPassage(form, _PROGRAM_PATH.sub("", line[start:end][:_LONGEST_PASSAGE]), Ending.INTERRUPTED, column)
        for (start, form), (end, _) in itertools.pairwise(starts)
    ]
    return earlier, last


_cached_passages = functools.lru_cache(maxsize=_MOST_CACHED)(_passages)


def _starts(line: str) -> list[tuple[int, Form]]:
    for forms in _BY_KIND if _ANY_MARK.search(line) else ():
        if starts := [(m.start(), form) for form in forms if form.mark in line for m in form.start.finditer(line)]:
            return starts[:1] if forms[0].kind is Kind.UNREAD else sorted(starts, key=operator.itemgetter(0))
    return []


def _joined(held: FoundPassage, line: str) -> str | None:
    assert held.form
    if held.ending is not Ending.LINE or len(held.text) + len(line) > _LONGEST_PASSAGE:
        return None
    return held.form.join(held.text, line)
