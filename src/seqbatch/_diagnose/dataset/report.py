"""The result of `check_dataset`, and how it reads in a terminal or a notebook."""

import html
from dataclasses import dataclass
from typing import Any

from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, first_few, printable
from seqbatch._base.pickling import Pickled
from seqbatch._batch.collate.collator import PadCollator, Rule


@dataclass(frozen=True)
class Problem(Pickled):
    field: Any  # as PadCollator's `fields` names it; None for the whole sample
    indices: list[int]
    message: str


@dataclass(frozen=True, repr=False, eq=False)
class Report(Pickled):
    problems: list[Problem]
    notes: list[Problem]  # these leave `ok` true
    lengths: Array | None  # of the first field that varies; 0 where a sample has none
    _samples: int
    _fields: dict[Any, str]
    _rules: dict[Any, Rule]
    _skip_none: bool
    _files: dict[int, str]

    @property
    def ok(self) -> bool:
        """True if there are no problems, repairable or not."""
        return not self.problems

    def collator(self) -> PadCollator:
        """A collator with the rules that this data calls for."""
        return PadCollator(self._rules.get(None, self._rules), skip_none=self._skip_none)

    def __repr__(self) -> str:
        names = {name: _title(name) for name in self._fields}
        width = max(map(len, names.values()), default=0)
        lines = [f"Checked {counted(self._samples, 'sample')}.", ""]
        lines += [f"  {names[name]:<{width}}  {about}" for name, about in self._fields.items()]
        lines += self._listed(self.problems, "problem") or ["", "No problems."]
        lines += self._listed(self.notes, "note")
        return "\n".join([*lines, "", f"collate_fn={printable(self.collator())}"])

    def _listed(self, problems: list[Problem], noun: str) -> list[str]:
        lines = ["", f"{counted(len(problems), noun)}:"] if problems else []
        for number, problem in enumerate(problems, 1):
            lines += ["", f"{number}. {_title(problem.field)}: {printable(problem.message)}"]
            lines += [
                f"   {counted(len(problem.indices), 'sample')}: {first_few(problem.indices, 10)}"
            ]
            if files := self._files_of(problem):
                lines += [f"   files: {first_few(files)}"]
        return lines

    def _files_of(self, problem: Problem) -> list[str]:
        return [self._files[index] for index in problem.indices if index in self._files]

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def _as_json(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "samples": self._samples,
            "ok": self.ok,
            "fields": {
                "" if name is None else str(name): text for name, text in self._fields.items()
            },
            "problems": [{**vars(p), "files": self._files_of(p)} for p in self.problems],
            "notes": [vars(note) for note in self.notes],
            "collator": repr(self.collator()),
        }


def _title(field: Any) -> str:
    return "the sample" if field is None else f"field {printable(repr(field))}"
