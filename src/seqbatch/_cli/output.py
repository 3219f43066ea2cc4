"""What `plan` and `bench` share: their caps, and printing and saving their table."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from seqbatch._base.atomic import check_writable
from seqbatch._base.messages import printable
from seqbatch._diagnose.bench.table import check_output
from seqbatch._plan.options import PlanOptions, make_plan_options


def table_options(args: Namespace) -> PlanOptions:
    """Checked before any slow work starts."""

    def is_source(output: Path) -> str | None:
        same = os.path.exists(args.source or "") and output.samefile(args.source)
        return "It is the SOURCE, which would be lost. Name another --output" if same else None

    if args.output is not None:
        check_output(args.output)
        check_writable(args.output, is_source)
    size = 32 if args.batch_size is None and args.max_tokens is None else args.batch_size
    return make_plan_options(size, max_tokens=args.max_tokens, oversize=args.oversize)


def show(table: Any, args: Namespace, above: str = "") -> None:
    """Saves first, as nobody may be reading the output, and prints even if that fails."""
    try:
        if args.output is not None:
            table.save(args.output)
    finally:
        print(json.dumps(table._as_json(), indent=2) if args.json else f"{above}{table}")
    if args.output is not None and not args.json:
        print(f"\nSaved to {printable(args.output)}", flush=True)
