"""The `gpueval` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpueval.catalog import Benchmark, benchmark_names, find_benchmark, known_benchmarks
from gpueval.errors import GpuevalError, GpuevalWarning, OptionError, listing
from gpueval.files import require_writable, write_file
from gpueval.options import Option, Settings, split_names
from gpueval.version import __version__

_MODELS = "ssd300, ssd512, siamrpn, torchvision:NAME, hf:NAME, ultralytics:FILE, module:factory, or an exported model"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = vars(_parser(words).parse_args(words))
        return int(arguments.pop("command")(**arguments) or 0)
    except GpuevalError as error:
        print(f"gpueval: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser(words: Sequence[str] = ()) -> argparse.ArgumentParser:
    """If `words` ask for help on a benchmark, only its own flags are shown."""
    named = (word.lower() for word in words if {"-h", "--help"} & set(words) and word.lower() in benchmark_names())
    shown = [find_benchmark(name) for name in named][:1] or known_benchmarks()
    parser = argparse.ArgumentParser(prog="gpueval", description="Official benchmark numbers for PyTorch models.")
    parser.add_argument("--version", action="version", version=f"gpueval {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[..., int | None], summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous and break a script.
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.argument_default = argparse.SUPPRESS
        own.set_defaults(command=function)
        return own

    run = command("run", _run, "run a model over a benchmark and score it")
    run.add_argument("--model", required=True, help=_MODELS)
    run.add_argument("--checkpoint", metavar="FILE", help="the model's weights")
    run.add_argument("--checkpoint-key", metavar="KEY", help="which of the checkpoint's sets of weights, such as ema")
    run.add_argument("--allow-pickle", action="store_true", help="let the checkpoint run code as it loads")
    run.add_argument("--config", metavar="FILE", help="settings for building the model")
    run.add_argument("--classes", type=split_names, help="the model's class names from label 0 on, separated by commas")
    run.add_argument("--no-progress", dest="progress", action="store_false", help="hide the progress bar")
    _add_benchmark_flags(run, shown, with_model=True)

    score = command("score", _score, "score result files")
    score.add_argument("--results", required=True, metavar="PATH", help="the result files")
    _add_benchmark_flags(score, shown, with_model=False)

    compare = command("compare", _compare, "rank saved results, with error bars on their differences")
    compare.add_argument("results", nargs="+", metavar="DIR", help="folders written by --save")
    compare.add_argument("--names", type=split_names, help="a name for each, separated by commas")
    compare.add_argument("--replicates", type=int, metavar="N", help="bootstrap draws (default: 1000)")
    compare.add_argument("--seed", type=int, metavar="N")
    compare.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    compare.add_argument(
        "--save", metavar="DIR", help="write the tables as Markdown, CSV and LaTeX, and a page with pictures"
    )
    compare.add_argument("--no-progress", dest="progress", action="store_false", help="hide the progress bar")

    demo = command("demo", _demo, "evaluate a small trained detector on drawings, with no download")
    demo.add_argument("--save", metavar="DIR", default="out/demo", help="for the drawings and results (%(default)s)")
    _add_flags(demo, Settings.declared(), "device", "backend")

    doctor = command("doctor", _doctor, "check this machine and every kernel, or a benchmark's data set")
    doctor.add_argument("benchmark", nargs="?", metavar="BENCHMARK", help="check this data set's layout and counts")
    _add_flags(doctor, Settings.declared(), "root", "split", "device")
    doctor.add_argument("--categories", type=split_names, help="your own data's class names, separated by commas")
    doctor.add_argument("--strict", action="store_true", help="with --target, fail if that GPU could not run here")
    doctor.add_argument("--require-gpu", action="store_true", help="fail without a usable GPU")
    doctor.add_argument("--target", metavar="sm_NN", help="compile every kernel for this GPU, which need not be here")

    command("list", _list, "list the benchmarks and their options")
    return parser


def _add_flags(parser: argparse._ActionsContainer, options: Mapping[str, Option], *only: str) -> None:
    """Values stay text here. Their own options parse and check them, so that a refusal reads as it does in Python."""
    for name, own in options.items():
        if own.kind.parse is not None and name in (only or options):
            text = f"{own.help}: {listing(own.kind.choices)}" if own.kind.choices else own.help
            form: dict[str, Any] = {"action": "store_true"} if own.kind.parse is bool else {"metavar": "VALUE"}
            if name == "autocast":
                form |= {"nargs": "?", "const": True}
            parser.add_argument(_flag(name), help=text, **form)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_benchmark_flags(parser: argparse.ArgumentParser, shown: Sequence[Benchmark], with_model: bool) -> None:
    several = ". Several, as coco,coco-segm, share one run" * with_model
    parser.add_argument("benchmark", metavar="BENCHMARK", help=listing((own.name for own in shown), 100) + several)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result as JSON")
    _add_flags(parser, {name: own for name, own in Settings.declared().items() if with_model or not own.with_model})
    alone = len(shown) == 1
    group = parser.add_argument_group(f"options of {shown[0].name}" if alone else "options of some benchmarks")
    options = {name: own for benchmark in shown for name, own in benchmark.options(with_model).items()}
    if not alone:  # an option's choices differ from one benchmark to the next
        options = {name: replace(own, kind=replace(own.kind, choices=())) for name, own in options.items()}
    _add_flags(group, options)


def _parsed(arguments: dict[str, Any], with_model: bool) -> dict[str, Any]:
    """With each flag's text as its value. A wrong one is refused here, before it can cost a model's download."""
    if with_model and "," in arguments["benchmark"]:
        names = arguments["benchmark"] = split_names(arguments["benchmark"])
    else:
        names = [arguments["benchmark"]]
    benchmarks, common = list(map(find_benchmark, names)), Settings.declared()
    own = {name: option for benchmark in benchmarks for name, option in benchmark.options(with_model).items()}
    for name, declared in (own | common).items():
        if isinstance(arguments.get(name), str):
            arguments[name] = declared.kind.read(arguments[name])
    others = {name for other in known_benchmarks() for name in other.options(with_model)}
    for benchmark in benchmarks:
        benchmark.configured({name: arguments[name] for name in arguments if name in others}, [*own, *common])
    Settings().given(arguments)
    return arguments


def _run(model: str, checkpoint: str | None = None, config: str | None = None, **arguments: Any) -> None:
    loading = {name: arguments.pop(name) for name in ("checkpoint_key", "allow_pickle") if name in arguments}
    arguments = _parsed(arguments, with_model=True)
    from gpueval.api import evaluate
    from gpueval.engine.building import load_model
    from gpueval.engine.devices import choose_device

    choose_device(arguments.get("device"))
    arguments.setdefault("name", Path(checkpoint).stem if checkpoint else model)
    _present(evaluate, load_model(model, checkpoint, config, **loading), **arguments)


def _score(results: str, **arguments: Any) -> None:
    arguments = _parsed(arguments, with_model=False)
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
    from gpueval.engine.saving import REPORT, RESULT
    from gpueval.report.format import read_result

    speaks = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
    if json is not None and speaks:
        require_writable(json.parent)
    with warnings.catch_warnings():
        # The printed result ends with its own warnings; only those come from this module's call.
        warnings.filterwarnings("ignore", category=GpuevalWarning, module=__name__)
        result = compute(*inputs, **arguments)
    if not speaks:
        return
    results = result if (several := isinstance(result, list)) else [result]
    print(*results, sep="\n\n")
    if json is not None and several:
        write_file(json, b"[%b]" % b",".join(own._encode() for own in results))
    elif json is not None:  # in place of the saved file, it must still name the archive
        is_saved = "save" in arguments and json.resolve() == Path(arguments["save"], RESULT).expanduser().resolve()
        write_file(json, result._encode(read_result(json).evidence if is_saved else None))
    for own in results if "save" in arguments else ():
        if (report := Path(arguments["save"], own.benchmark * several, REPORT)).expanduser().exists():
            print(f"\nReport: {report}")


def _doctor(**arguments: Any) -> int:
    from gpueval.cli.doctor import check_data_set, check_machine

    for_machine = {k: arguments.pop(k) for k in ("device", "target", "strict", "require_gpu") if k in arguments}
    if arguments and "benchmark" not in arguments:
        raise OptionError("Name the benchmark whose data set to check, as in: gpueval doctor voc07 --root DIR")
    status = check_machine(**for_machine) if not arguments or "require_gpu" in for_machine else 0
    return status or (check_data_set(**arguments) if arguments else 0)


def _list() -> None:
    width = max(map(len, names := benchmark_names()))
    for name in names:
        try:
            benchmark = find_benchmark(name)
        except GpuevalError as error:
            print(f"{name:{width}}  {error}")
            continue
        flags = (_flag(option) for option, own in benchmark.options(with_model=True).items() if own.kind.parse)
        print(f"{name:{width}}  {benchmark.summary}\n{'':{width}}  {' '.join(flags)}")
