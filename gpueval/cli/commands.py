"""The `gpueval` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gpueval.errors import GpuevalError, GpuevalWarning, OptionError
from gpueval.files import require_writable, write_file
from gpueval.registry import BENCHMARKS, find_benchmark
from gpueval.registry.entries import Option, names
from gpueval.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = vars(_parser().parse_args(argv))
        return int(arguments.pop("command")(**arguments) or 0)
    except GpuevalError as error:
        print(f"gpueval: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpueval", description="Official benchmark numbers for PyTorch models.")
    parser.add_argument("--version", action="version", version=f"gpueval {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous and break a script.
        own = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        own.set_defaults(command=function)
        return own

    run = command("run", _run, "run a model over a benchmark and score it")
    run.add_argument(
        "--model", required=True, help="ssd300, siamrpn, torchvision:NAME, hf:NAME or package.module:factory"
    )
    run.add_argument("--checkpoint", metavar="FILE", help="the model's weights")
    run.add_argument("--config", metavar="FILE", help="settings for building the model")
    run.add_argument("--classes", type=names, help="the model's class names from label 0 on, separated by commas")
    run.add_argument("--batch-size", type=int, metavar="N")
    run.add_argument("--num-workers", type=int, metavar="N")
    run.add_argument("--autocast", nargs="?", const=True, choices=["float16", "bfloat16"], help="use mixed precision")
    run.add_argument("--resume", action="store_true", help="continue a killed run from its --save folder")
    run.add_argument("--no-progress", dest="progress", action="store_false", help="hide the progress bar")
    _add_benchmark_flags(run, with_model=True)

    score = command("score", _score, "score result files")
    score.add_argument("--results", required=True, metavar="PATH", help="the result files")
    _add_benchmark_flags(score, with_model=False)

    compare = command("compare", _compare, "rank saved results, with error bars on their differences")
    compare.add_argument("results", nargs="+", metavar="DIR", help="folders written by --save")
    compare.add_argument("--names", type=names, help="a name for each, separated by commas")
    compare.add_argument("--replicates", type=int, metavar="N", help="bootstrap draws (default: 1000)")
    compare.add_argument("--seed", type=int, metavar="N")
    compare.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    compare.add_argument("--save", metavar="DIR", help="write the tables as Markdown, CSV and LaTeX")

    demo = command("demo", _demo, "evaluate a small trained detector on drawings, with no download")
    demo.add_argument("--save", metavar="DIR", default="out/demo", help="for the drawings and results (%(default)s)")
    _add_device_flags(demo)

    doctor = command("doctor", _doctor, "check this machine and every kernel, or a benchmark's data set")
    doctor.add_argument("benchmark", nargs="?", metavar="BENCHMARK", help="check this data set's layout and counts")
    doctor.add_argument("--root", metavar="DIR", help="the data set (default: $GPUEVAL_DATA, ./data or ~/data)")
    doctor.add_argument("--split", help="default: the one that papers report")
    doctor.add_argument("--categories", type=names, help="your own data's class names, separated by commas")
    doctor.add_argument("--strict", action="store_true", help="with --target, fail if that GPU could not run here")
    doctor.add_argument("--require-gpu", action="store_true", help="fail without a usable GPU")
    doctor.add_argument("--device", help="cpu, cuda or cuda:N")
    doctor.add_argument("--target", metavar="sm_NN", help="compile every kernel for this GPU, which need not be here")

    command("list", _list, "list the benchmarks and their options")
    return parser


def _add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--backend", help="auto (default), triton or torch")


def _add_benchmark_flags(parser: argparse.ArgumentParser, with_model: bool) -> None:
    parser.add_argument("benchmark", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    parser.add_argument("--root", metavar="DIR", help="the data set (default: $GPUEVAL_DATA, ./data or ~/data)")
    parser.add_argument("--split", help="default: the one that papers report")
    parser.add_argument("--limit", type=int, metavar="N", help="score only the first N")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result as JSON")
    parser.add_argument("--save", metavar="DIR", help="write result.json, a report and a model's result files")
    parser.add_argument("--name", help="what reports and comparisons call the result")
    _add_device_flags(parser)
    group = parser.add_argument_group("options of some benchmarks (see `gpueval list`)")
    offered = (o for entry in BENCHMARKS.values() for o in entry.options + (entry.model_options if with_model else ()))
    for flag, option in _flags(offered).items():
        kind: dict[str, Any] = {"action": "store_true"} if option.parse is bool else {"type": option.parse}
        group.add_argument(flag, help=option.help, **kind)


def _flags(options: Iterable[Option]) -> dict[str, Option]:
    return {f"--{option.name.replace('_', '-')}": option for option in options if option.parse is not None}


def _run(model: str, checkpoint: str | None = None, config: str | None = None, **arguments: Any) -> None:
    from gpueval.api import evaluate
    from gpueval.engine.building import load_model

    find_benchmark(arguments["benchmark"])  # a typo should not cost a model download
    arguments.setdefault("name", Path(checkpoint).stem if checkpoint else model)
    _present(evaluate, load_model(model, checkpoint, config), **arguments)


def _score(results: str, **arguments: Any) -> None:
    from gpueval.api import score

    if "json" in arguments:
        inputs = {Path(path).expanduser().resolve() for path in (results, arguments.get("root", results))}
        if arguments["json"].resolve() in inputs:
            raise OptionError(f"--json would replace the input {arguments['json']}. Name another file.")
    _present(score, results, **arguments)


def _compare(results: list[str], save: str | None = None, **arguments: Any) -> None:
    from gpueval.report.comparison import compare
    from gpueval.report.result import load_result

    folders = (path.parent if path.name == "result.json" else path for path in map(Path, results))
    loaded = list(map(load_result, results))
    if len({result.name for result in loaded}) < len(loaded):
        arguments.setdefault("names", [folder.absolute().name for folder in folders])
    comparison = compare(*loaded, **arguments)
    print(comparison)
    if save is not None:
        comparison.save(save)


def _demo(**arguments: Any) -> None:
    from gpueval.demo.run import run_demo

    _present(run_demo, **arguments)


def _present(compute: Any, *inputs: Any, json: Path | None = None, **arguments: Any) -> None:
    from gpueval.report.document import REPORT
    from gpueval.report.result import encode

    speaks = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
    if json is not None and speaks:
        require_writable(json.parent)
    with warnings.catch_warnings():
        # The printed result ends with its own warnings; only those come from this module's call.
        warnings.filterwarnings("ignore", category=GpuevalWarning, module=__name__)
        result = compute(*inputs, **arguments)
    if speaks:
        print(result)
        if json is not None:
            write_file(json, encode(result))
        if "save" in arguments:
            print(f"\nReport: {Path(arguments['save'], REPORT)}")


def _doctor(**arguments: Any) -> int:
    from gpueval.cli.doctor import check_data_set, check_machine

    for_machine = {
        name: arguments.pop(name) for name in ("device", "target", "strict", "require_gpu") if name in arguments
    }
    if arguments and "benchmark" not in arguments:
        raise OptionError("Name the benchmark whose data set to check, as in: gpueval doctor voc07 --root DIR")
    status = check_machine(**for_machine) if not arguments or "require_gpu" in for_machine else 0
    return status or (check_data_set(**arguments) if arguments else 0)


def _list() -> None:
    width = max(map(len, BENCHMARKS))
    for name, entry in BENCHMARKS.items():
        print(f"{name:{width}}  {entry.summary}")
        print(f"{'':{width}}  {' '.join(_flags(entry.options + entry.model_options))}")
