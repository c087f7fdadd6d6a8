"""`diffsamp train`."""

from pathlib import Path
from typing import Annotated

import typer

from diffsamp import training
from diffsamp.cli.options import Device, check_device
from diffsamp.training.loop import SAVE_EVERY
from diffsamp.training.tables import TableOptions


def train(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="A .npy, .npz or .csv file, or a folder of pictures.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the model.")] = Path("model"),
    labels: Annotated[
        str | None, typer.Option(help="A column, an array of the .npz, or a .npy file.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="The array of a .npz file that holds the data.")] = None,
    size: Annotated[int | None, typer.Option(help="Scale and crop a folder's pictures to this side.")] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether a table's first row names its columns.")
    ] = None,
    delimiter: Annotated[str | None, typer.Option(help="The character between a table's cells.")] = None,
    decimal: Annotated[str | None, typer.Option(help="A table's decimal mark, '.' or ','.")] = None,
    skip_lines: Annotated[int, typer.Option(help="Lines to leave out at the top of a table.")] = 0,
    totals: Annotated[bool | None, typer.Option(help="Whether to leave out a table's last row.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A column to leave out; repeatable.")] = None,
    exact_labels: Annotated[bool, typer.Option(help="Take labels such as a and A for two classes.")] = False,
    objective: Annotated[str | None, typer.Option(help="flow (the default) or score.")] = None,
    optimizer: Annotated[str | None, typer.Option(help="adamw (the default), sgd or msgd.")] = None,
    m: Annotated[float | None, typer.Option(help="M-SGD: add the gradient noise of this batch size.")] = None,
    steps: Annotated[int | None, typer.Option(help="In all: 4,000 for vectors, 20,000 for images.")] = None,
    batch: Annotated[int | None, typer.Option(help="By default it follows the data's shape.")] = None,
    lr: Annotated[float | None, typer.Option(help="By default 0.002; images 0.001, SGD 0.03.")] = None,
    ema: Annotated[
        float | None, typer.Option(help="Decay of the weights' average; 0.999 by default.")
    ] = None,
    label_dropout: Annotated[float | None, typer.Option(help="For guidance; 0.1 by default.")] = None,
    width: Annotated[int | None, typer.Option(help="Of the network, a multiple of 8.")] = None,
    precision: Annotated[str | None, typer.Option(help="fp32 (the default) or bf16.")] = None,
    seed: Annotated[int | None, typer.Option(help="0 by default.")] = None,
    resume: Annotated[bool, typer.Option(help="Go on from the checkpoint in --out.")] = False,
    save_every: Annotated[float, typer.Option(help="Seconds between checkpoints.")] = SAVE_EVERY,
    device: Device = None,
) -> None:
    """Train a flow or diffusion model on your data."""
    check_device(device)
    # Settings that were left out follow the data, or the run that is resumed.
    chosen = {name: context.params[name] for name in training.Settings.model_fields}
    table = {name: context.params[name] for name in TableOptions.model_fields} | {"ignore": ignore or ()}
    training.train(
        training.read_data(data, labels, key=key, size=size, **table),
        out,
        resume=resume,
        save_every=save_every,
        device=device,
        **{name: value for name, value in chosen.items() if value is not None},
    )
    print(f"The model is in {out}; `diffsamp sample` takes that folder.")
