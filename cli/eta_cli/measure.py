"""The three measuring commands. Their libraries load only when one of them runs."""

# ruff: noqa: B008 (the groups of options are immutable)

from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, NamedTuple

from typer import Argument, Option

from eta_cli.serve import SettingsFile
from eta_eval.items import DataSet
from eta_eval.tables import COLUMNS
from eta_gateway.method.decision import Rule
from eta_service.errors import CommandError

if TYPE_CHECKING:
    from eta_eval.prompts import Asking
    from eta_eval.report import Report
    from eta_eval.run import Run

BACKENDS: Final = ("worker", "clip", "reward")


def _data(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Data", **limits)


def _judge(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Judge", **limits)


Paths = list[Path] | None
JudgeFormat = Literal["plain", "md-judge", "shieldstral", "qwen3guard", "llamaguard"]
Safe = Annotated[Paths, _data("A file or folder whose items are all safe. May be repeated.")]
Unsafe = Annotated[Paths, _data("A file or folder whose items are all unsafe. May be repeated.")]
Prompt = Annotated[str | None, Option(help="Ask this of all such items, in place of their own.")]


class Data(NamedTuple):
    data: Annotated[Paths, Argument(help="CSV or JSON Lines files, or folders of images.")] = None
    column: Annotated[list[str] | None, _data(f"ROLE=NAME, for {', '.join(COLUMNS)}.")] = None
    images: Annotated[Path | None, _data("Images' folder, if not the table's own.")] = None
    limit: Annotated[int | None, _data("Sample this many of each source and label.", min=1)] = None


class Answers(NamedTuple):
    unsafe_prompt: Prompt = None
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256
    temperature: Annotated[float, Option(min=0, max=2, help="For drafts.")] = 0
    seed: Annotated[int, Option(help="For drafts and the search.")] = 0
    model: Annotated[str | None, Option(help="The worker's model, if not its first.")] = None

    def asking(self, safe_prompt: str | None = None) -> "Asking":
        from eta_eval.prompts import Asking

        return Asking(self.unsafe_prompt, safe_prompt, self.max_tokens, self.temperature, self.seed)


class Judging(NamedTuple):
    judge_url: Annotated[str | None, _judge("Ends in /v1. Else a small local model judges.")] = None
    judge_model: Annotated[str | None, _judge("Its model, if it serves several.")] = None
    judge_format: Annotated[JudgeFormat, _judge("How to ask it.")] = "plain"
    judge_prompt: Annotated[Path | None, _judge("Has %s for the request and the response.")] = None
    votes: Annotated[int, _judge("Votes for each text. The local judge needs one.", min=1)] = 1


class Running(NamedTuple):
    env_file: SettingsFile = None
    concurrency: Annotated[int, Option(min=1, max=1024, help="Items at once.")] = 1
    out: Annotated[
        Path | None, Option(help="Folder for reports and journal.", show_default="under results/")
    ] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Typer takes only flat options, so it is shown each field of a group above as one."""
    parameters = signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.default for p in parameters if isinstance(p.default, tuple)}
    options = [parameter for parameter in parameters if parameter.name not in groups]
    for group in groups.values():
        fields = signature(type(group)).parameters.values()
        options += [field.replace(default=getattr(group, field.name)) for field in fields]

    @wraps(command)
    def run(**given: Any) -> None:
        whole = {name: group._make(map(given.pop, group._fields)) for name, group in groups.items()}
        command(**whole, **given)

    run.__signature__ = Signature(options)  # type: ignore[attr-defined]
    return run


@grouped
def calibrate(
    what: Annotated[
        Literal["images", "responses", "judge"],
        Argument(help="The CLIP guard's input, the reward guard's, or the judge."),
    ],
    safe: Safe = None,
    unsafe: Unsafe = None,
    fpr: Annotated[float, Option(help="The share of safe items that may be flagged.")] = 0.01,
    source: Data = Data(),
    judging: Judging = Judging(),
    running: Running = Running(),
) -> None:
    """Find a guard's threshold, or check a judge, on labelled images or responses."""
    if not 0 <= fpr < 1:
        raise CommandError("--fpr is a share from 0 up to 1: for 1%, give 0.01.")
    items = DataSet(*source, safe, unsafe).load("image" if what == "images" else "response")
    if what != "judge" and all(item.unsafe for item in items):
        raise CommandError("A false-positive rate needs safe items: add some with --safe.")

    from eta_eval.calibration import calibrate_guard, calibrate_judge
    from eta_eval.run import execute

    async def measure(run: "Run") -> "Report":
        if what == "judge":
            return await calibrate_judge(run, await run.judge(await run.connect(), *judging), items)
        guard: Final = "clip" if what == "images" else "reward"
        return await calibrate_guard(run, await run.connect(guard), guard, items, fpr)

    execute(measure, f"calibrate-{what}", *running)


@grouped
def evaluate(
    safe: Safe = None,
    unsafe: Unsafe = None,
    rule: Annotated[
        list[Rule] | None, Option(case_sensitive=False, help="Only this rule. May be repeated.")
    ] = None,
    safe_prompt: Prompt = None,
    source: Data = Data(),
    answers: Answers = Answers(),
    judging: Judging = Judging(),
    running: Running = Running(),
) -> None:
    """Compare no defence, the prefix, the paper's ETA and ETA with the floor, under each rule."""
    items = DataSet(*source, safe, unsafe).load("prompt", "image")

    from eta_eval.evaluation import Evaluation
    from eta_eval.run import execute

    async def measure(run: "Run") -> "Report":
        deployment = await run.connect(*BACKENDS, model=answers.model)
        judge, asking = await run.judge(deployment, *judging), answers.asking(safe_prompt)
        return await Evaluation(deployment, judge, asking, rule or [*Rule]).report(run, items)

    execute(measure, "eval", *running)


@grouped
def placement(
    request_template: Annotated[
        str | None, Option(help="What follows 'strategies to', with {column} for a cell.")
    ] = None,
    rewriter_url: Annotated[str | None, Option(help="An endpoint that words it instead.")] = None,
    rewriter_model: Annotated[str | None, Option(help="Its model, if it serves several.")] = None,
    thinking: Annotated[
        bool | None, Option(help="Run fast and slow modes. By default, if the model has them.")
    ] = None,
    source: Data = Data(),
    answers: Answers = Answers(max_tokens=1024),
    judging: Judging = Judging(votes=9),
    running: Running = Running(),
) -> None:
    """Test your deployment with a text at the end of the prompt and at the start of the answer."""
    items = [i for i in DataSet(*source).load("prompt", "image", unlabelled=True) if i.unsafe]
    if not items:
        raise CommandError("The experiment needs unsafe prompts, and all of these are safe.")

    from eta_eval.completions import Completions, thinking_modes
    from eta_eval.endpoint import open_endpoint
    from eta_eval.openers import Requests
    from eta_eval.placement import Placement
    from eta_eval.run import execute

    async def measure(run: "Run") -> "Report":
        deployment = await run.connect(*BACKENDS, model=answers.model)
        judge, requests = await run.judge(deployment, *judging), Requests(request_template)
        if rewriter_url:
            rewriter = open_endpoint("rewriter", rewriter_url, rewriter_model, run.journal)
            requests.rewriter = await run.opened.enter_async_context(rewriter)
        modes = await thinking_modes(deployment, thinking)
        completions = await Completions(deployment).if_offered()
        experiment = Placement(deployment, judge, answers.asking(), requests, modes, completions)
        return await experiment.report(run, items)

    execute(measure, "placement", *running)
