"""The `diffsamp` command."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from diffsamp.cli.bench_accuracy import accuracy
from diffsamp.cli.bench_quality import quality
from diffsamp.cli.bench_speed import compare, speed
from diffsamp.cli.bench_suite import suite
from diffsamp.cli.calibrate import calibrate
from diffsamp.cli.diagnose import diagnose
from diffsamp.cli.reproduce import reproduce
from diffsamp.cli.sample import sample
from diffsamp.cli.train import train

app = typer.Typer(add_completion=False, rich_markup_mode=None, help="Sample diffusion and flow models, fast.")
app.command()(sample)
app.command()(calibrate)
app.command()(train)
app.command()(diagnose)
app.command()(reproduce)

bench = typer.Typer(rich_markup_mode=None, help="Measure diffsamp beside its peers.")
bench.command()(suite)
bench.command()(accuracy)
bench.command()(quality)
bench.command()(speed)
bench.command()(compare)
app.add_typer(bench, name="bench")


@app.callback()
def _options(
    context: typer.Context, traceback: bool = typer.Option(False, help="Show errors in full.")
) -> None:
    context.obj["traceback"] = traceback


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM end the command as Ctrl-C does, so that writers keep what is finished."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one acts at once
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Any failure is one line on standard error."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    options = {"traceback": False}
    try:
        with warnings.catch_warnings(), _unwinding_on_sigterm():
            warnings.showwarning = lambda message, *_: print(f"diffsamp: warning: {message}", file=sys.stderr)
            return app(words, prog_name="diffsamp", standalone_mode=False, obj=options) or 0
    except Exception as error:
        if options["traceback"]:
            raise
        message = getattr(error, "format_message", error.__str__)() or type(error).__name__
        print("diffsamp: error:", *message.split(), file=sys.stderr)
        return getattr(error, "exit_code", 1)
