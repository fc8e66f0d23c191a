"""The `eta` command. Commands import what they need when they run, so that help is quick."""

import sys

import typer

from eta_cli import ask, doctor, measure, review, serve, up
from eta_service.errors import CommandError

EXTRAS = {
    "models": {"accelerate", "numpy", "open_clip", "torch", "torchvision", "transformers"},
    "eval": {"jinja2", "matplotlib", "openai", "scipy", "sklearn", "tqdm"},
}

app = typer.Typer(
    help="Make a vision-language model safer without retraining it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
guard = typer.Typer(help="Run a guard.", no_args_is_help=True)

app.command()(up.up)
app.command()(ask.ask)
app.command()(doctor.doctor)
app.command()(serve.gateway)
app.command()(serve.worker)
app.add_typer(guard, name="guard")
guard.command()(serve.clip)
guard.command()(serve.reward)
app.command()(review.review)
app.command()(measure.calibrate)
app.command("eval")(measure.evaluate)
app.command()(measure.placement)


def run() -> None:
    try:
        app(prog_name="eta")
    except CommandError as error:
        sys.exit(f"eta: {error}")
    except ModuleNotFoundError as error:
        for extra, modules in EXTRAS.items():
            if error.name in modules:
                install = f"pip install '.[{extra}]'"
                sys.exit(f"eta: This command needs the `{extra}` extra: in a clone, {install}")
        raise
