"""Export a model as a bundle: checked ONNX graphs for predictions and for uncertainty."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from ..errors import ExportError
from ..runtime.bundle.manifest import Precision, Task, VarianceForm
from .jobs import names

_TENSOR_FILES = (".npy", ".npz", ".pt", ".pth", ".safetensors")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, file.py:callable, "
        "package.module:callable or file.onnx",
    )
    parser.add_argument(
        "-o", "--output", metavar="DIR", type=Path, required=True, help="the bundle's folder"
    )

    model = parser.add_argument_group("the model")
    model.add_argument(
        "--arg",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="a Python literal or a string for the model's constructor, as in drop_path_rate=0.1",
    )
    weights = model.add_mutually_exclusive_group()
    weights.add_argument(
        "--weights", metavar="FILE", type=Path, help="safetensors, a state dict or a checkpoint"
    )
    weights.add_argument(
        "--random-weights",
        action="store_true",
        help="export untrained weights, to try an architecture",
    )
    model.add_argument(
        "--weights-key", metavar="KEY", help="which of a checkpoint's sets of weights to take"
    )
    model.add_argument(
        "--trust-pickle",
        action="store_true",
        help="let the files of weights, example, preprocessing and scalers run their pickled code",
    )

    interface = parser.add_argument_group("its inputs and outputs")
    interface.add_argument(
        "--input",
        metavar="SPEC",
        action="append",
        default=[],
        help="as in 'x:float32[batch,3,224,224]'; a word is a dynamic axis",
    )
    interface.add_argument(
        "--limit",
        metavar="AXIS=N",
        action="append",
        default=[],
        help="the largest size that the bundle accepts on a dynamic axis, as in tokens=512",
    )
    interface.add_argument(
        "--example",
        metavar="FILE",
        type=Path,
        help="real inputs: .npy, .npz, .pt or .safetensors; with --preprocessing, also a table",
    )
    interface.add_argument("--task", choices=get_args(Task), help="what the outputs mean")
    interface.add_argument(
        "--class-axis", metavar="N", type=int, help="the classes' axis, where an output has several"
    )
    interface.add_argument(
        "--variance",
        metavar="OUTPUT:FORM",
        action="append",
        help="where the network predicts its own variance, as in output_1:log_variance. OUTPUT is "
        "a name or second_half, after MEAN= where the mean is in doubt; FORM is "
        f"{', '.join(get_args(VarianceForm))}",
    )
    interface.add_argument(
        "--labels", metavar="FILE", type=Path, help="the classes' or targets' names, one to a line"
    )
    interface.add_argument(
        "--columns",
        metavar="A,B,...",
        type=names,
        help="a table's column names, in the model's order",
    )
    for option, role in ("--input-scaler", "inputs"), ("--target-scaler", "targets"):
        interface.add_argument(
            option,
            metavar="FILE",
            type=Path,
            help=f"the fitted scikit-learn scaler of the {role}, saved with joblib or pickle, so "
            "that the bundle works in their original units",
        )
    prepared = interface.add_mutually_exclusive_group()
    prepared.add_argument(
        "--preprocessing",
        metavar="FILE",
        type=Path,
        help="a fitted scikit-learn ColumnTransformer or Pipeline, saved with joblib or pickle, "
        "so that the bundle takes raw records",
    )
    prepared.add_argument(
        "--transform",
        metavar="FILE.py:NAME",
        help="the torchvision transform that prepares the model's images, so that it takes files",
    )
    prepared.add_argument(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="a hub name, a folder or a tokenizer.json, for a text model that lacks its own",
    )

    sampling = parser.add_argument_group("uncertainty")
    sampling.add_argument(
        "--always-on",
        metavar="SITE",
        action="append",
        default=[],
        help="noise that stays on in eval mode on purpose: predictions use its mean, and "
        "uncertainty samples it; '*' names all",
    )
    sampling.add_argument(
        "--strip",
        metavar="SITE",
        action="append",
        default=[],
        help="use a random draw's mean, and leave it out of uncertainty: the spread shrinks",
    )
    sampling.add_argument(
        "--no-uncertainty", action="store_true", help="export for predictions only"
    )

    precision = parser.add_argument_group("precision")
    precision.add_argument(
        "--precision",
        choices=get_args(Precision),
        default="fp32",
        help="fp16 is for GPUs; int8 is for CPUs, and is calibrated on the rows of --example",
    )
    precision.add_argument(
        "--max-change",
        metavar="SHARE",
        type=float,
        help="how far predictions may move from those of fp32; default: 0.05",
    )


def run(args: argparse.Namespace) -> None:
    from ..export import export_model
    from ..export.precision.lowering import MAX_CHANGE, NEEDS_EXAMPLES
    from ..export.sources import Request, load_source, parse_arguments, parse_limits

    # Without --example, a source makes one up.
    if args.precision == "int8" and not args.example:
        raise ExportError(NEEDS_EXAMPLES)
    transformer, records = _read_table(args) if args.preprocessing else (None, None)
    input_scaler = _read_fitted(args.input_scaler, args)
    target_scaler = _read_fitted(args.target_scaler, args)
    source = load_source(
        Request(
            source=args.source,
            arguments=parse_arguments(args.arg),
            weights=args.weights,
            weights_key=args.weights_key,
            random_weights=args.random_weights,
            trust_pickle=args.trust_pickle,
            inputs=tuple(args.input),
            limits=parse_limits(args.limit),
            example=None if records else args.example,
            encoded=bool(args.preprocessing),
            task=args.task,
            class_axis=args.class_axis,
            labels=args.labels,
            tokenizer=args.tokenizer,
            transform=args.transform,
        )
    )
    if args.preprocessing:
        source = replace(source, transform=transformer, example=records or source.example)
    for note in source.notes:
        print(note, flush=True)
    report = export_model(
        source.model,
        source.example,
        args.output,
        strip=args.strip,
        always_on=args.always_on,
        columns=args.columns,
        input_scaler=input_scaler,
        target_scaler=target_scaler,
        variance=args.variance,
        uncertainty=not args.no_uncertainty,
        precision=args.precision,
        max_change=MAX_CHANGE if args.max_change is None else args.max_change,
        **source.options(),
    )
    print(report)


def _read_table(args: argparse.Namespace) -> tuple[Any, dict[str, Any] | None]:
    """The transformer and, if the example is a table's file, its raw columns."""
    from ..export.interface.encoding.table import read_encoding
    from ..offline.feed.example import first_rows

    transformer = _read_fitted(args.preprocessing, args)
    if args.example is None or args.example.suffix.lower() in _TENSOR_FILES:
        return transformer, None
    return transformer, first_rows(args.example, read_encoding(transformer, args.columns)[0])


def _read_fitted(path: Path | None, args: argparse.Namespace) -> Any:
    if path is None:
        return None
    from ..export.sources.transformer_files import read_transformer

    transformer, notes = read_transformer(path, trust_pickle=args.trust_pickle)
    for note in notes:
        print(note, flush=True)
    return transformer
