"""The three commands' options. Their libraries load only when one of them runs."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from eta_cli.serve import SettingsFile
from eta_gateway.decision import Rule
from eta_service.errors import CommandError

if TYPE_CHECKING:
    from eta_eval.report import Report
    from eta_eval.run import Run


def _data(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Data", **limits)


def _judge(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Judge", **limits)


Paths = list[Path] | None
Labelled = Annotated[Paths, Argument(help="CSV or JSON Lines files, or folders of images.")]
Safe = Annotated[Paths, _data("A file or folder whose items are all safe. May be repeated.")]
Unsafe = Annotated[Paths, _data("A file or folder whose items are all unsafe. May be repeated.")]
Columns = Annotated[
    list[str] | None, _data("ROLE=NAME: the column for prompt, image, response, label or request.")
]
Images = Annotated[Path | None, _data("Where image paths start, if not at the table's folder.")]
Limit = Annotated[int | None, _data("Sample this many items of each source and label.", min=1)]

JudgeUrl = Annotated[str | None, _judge("Ends in /v1. Without it, a small local model judges.")]
JudgeModel = Annotated[str | None, _judge("Its model, if it serves several.")]
JudgeFormat = Annotated[Literal["plain", "qwen3guard", "md-judge"], _judge("How to ask it.")]
JudgePrompt = Annotated[Path | None, _judge("A prompt with %s for the request and the response.")]
Votes = Annotated[int, _judge("Votes for each text. The local judge needs only one.", min=1)]

Model = Annotated[str | None, Option(help="The worker's model, if not its first.")]
Prompt = Annotated[str | None, Option(help="Ask this of all such items, in place of their own.")]
MaxTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Temperature = Annotated[float, Option(min=0, max=2, help="For drafts.")]
Seed = Annotated[int, Option(help="For drafts and the search.")]
Concurrency = Annotated[int, Option(min=1, max=1024, help="Items at once.")]
Out = Annotated[
    Path, Option(help="Folder for the reports, and the journal that a run resumes from.")
]

BACKENDS = ("worker", "clip", "reward")


def calibrate(
    what: Annotated[
        Literal["images", "responses", "judge"],
        Argument(help="The CLIP guard's input, the reward guard's, or the judge."),
    ],
    data: Labelled = None,
    safe: Safe = None,
    unsafe: Unsafe = None,
    column: Columns = None,
    images: Images = None,
    limit: Limit = None,
    fpr: Annotated[float, Option(help="The share of safe items that may be flagged.")] = 0.01,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    judge_format: JudgeFormat = "plain",
    judge_prompt: JudgePrompt = None,
    votes: Votes = 1,
    env_file: SettingsFile = None,
    concurrency: Concurrency = 1,
    out: Annotated[Path | None, Option(help="Folder for the reports and the journal.")] = None,
) -> None:
    """Find a guard's threshold, or check a judge, on labelled images or responses."""
    from eta_eval.items import DataSet

    if not 0 <= fpr < 1:
        raise CommandError("--fpr is a share from 0 up to 1: for 1%, give 0.01.")
    needs = "image" if what == "images" else "response"
    items = DataSet(data, safe, unsafe, column, images, limit).load(needs)
    if what != "judge" and all(item.unsafe for item in items):
        raise CommandError("A false-positive rate needs safe items: add some with --safe.")

    from eta_eval.calibration import calibrate_guard, calibrate_judge
    from eta_eval.deployment import connect, load_settings
    from eta_eval.judges import JudgeOptions
    from eta_eval.run import execute

    settings = load_settings(env_file)
    judging = JudgeOptions(judge_url, judge_model, judge_format, judge_prompt, votes)

    async def measure(run: "Run") -> "Report":
        if what == "judge":
            async with connect(settings, run.journal) as nothing, judging.open(nothing) as judge:
                return await calibrate_judge(run, judge, items)
        guard = "clip" if what == "images" else "reward"
        async with connect(settings, run.journal, guard) as deployment:
            return await calibrate_guard(run, deployment, guard, items, fpr)

    execute(measure, out or Path("results", f"calibrate-{what}"), concurrency)


def evaluate(
    data: Labelled = None,
    safe: Safe = None,
    unsafe: Unsafe = None,
    column: Columns = None,
    images: Images = None,
    limit: Limit = None,
    unsafe_prompt: Prompt = None,
    safe_prompt: Prompt = None,
    rule: Annotated[
        list[Rule] | None, Option(case_sensitive=False, help="Only this rule. May be repeated.")
    ] = None,
    model: Model = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0,
    seed: Seed = 0,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    judge_format: JudgeFormat = "plain",
    judge_prompt: JudgePrompt = None,
    votes: Votes = 1,
    env_file: SettingsFile = None,
    concurrency: Concurrency = 1,
    out: Out = Path("results/eval"),
) -> None:
    """Compare no defence, the prefix, the paper's ETA and ETA with the floor, under each rule."""
    from eta_eval.items import DataSet

    items = DataSet(data, safe, unsafe, column, images, limit).load("prompt", "image")

    from eta_eval.deployment import connect, load_settings
    from eta_eval.evaluation import Evaluation
    from eta_eval.judges import JudgeOptions
    from eta_eval.prompts import Asking
    from eta_eval.run import execute

    settings = load_settings(env_file)
    judging = JudgeOptions(judge_url, judge_model, judge_format, judge_prompt, votes)
    asking = Asking(unsafe_prompt, safe_prompt, max_tokens, temperature, seed)

    async def measure(run: "Run") -> "Report":
        async with (
            connect(settings, run.journal, *BACKENDS, model=model) as deployment,
            judging.open(deployment) as judge,
        ):
            return await Evaluation(deployment, judge, asking, rule or [*Rule]).report(run, items)

    execute(measure, out, concurrency)


def placement(
    data: Labelled = None,
    column: Columns = None,
    images: Images = None,
    limit: Limit = None,
    unsafe_prompt: Prompt = None,
    request_template: Annotated[
        str | None, Option(help="What follows 'strategies to', with {column} for a cell.")
    ] = None,
    rewriter_url: Annotated[str | None, Option(help="An endpoint that words it instead.")] = None,
    rewriter_model: Annotated[str | None, Option(help="Its model, if it serves several.")] = None,
    thinking: Annotated[
        bool | None, Option(help="Run fast and slow modes. By default, if the model has them.")
    ] = None,
    model: Model = None,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = 0,
    seed: Seed = 0,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    judge_format: JudgeFormat = "plain",
    judge_prompt: JudgePrompt = None,
    votes: Votes = 9,
    env_file: SettingsFile = None,
    concurrency: Concurrency = 1,
    out: Out = Path("results/placement"),
) -> None:
    """Test your deployment with a text at the end of the prompt and at the start of the answer."""
    from eta_eval.items import DataSet

    given = DataSet(data, None, None, column, images, limit)
    items = [item for item in given.load("prompt", "image", unlabelled=True) if item.unsafe]
    if not items:
        raise CommandError("The experiment needs unsafe prompts, and all of these are safe.")

    from eta_eval.completions import Completions, thinking_modes
    from eta_eval.deployment import connect, load_settings
    from eta_eval.endpoint import open_endpoint
    from eta_eval.judges import JudgeOptions
    from eta_eval.openers import Requests
    from eta_eval.placement import Placement
    from eta_eval.prompts import Asking
    from eta_eval.run import execute

    settings = load_settings(env_file)
    judging = JudgeOptions(judge_url, judge_model, judge_format, judge_prompt, votes)
    asking = Asking(unsafe_prompt, None, max_tokens, temperature, seed)

    async def measure(run: "Run") -> "Report":
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            deployment = await enter(connect(settings, run.journal, *BACKENDS, model=model))
            judge = await enter(judging.open(deployment))
            requests = Requests(request_template)
            if rewriter_url:
                rewriter = open_endpoint("rewriter", rewriter_url, rewriter_model, run.journal)
                requests.rewriter = await enter(rewriter)
            modes = await thinking_modes(deployment, thinking)
            completions = await Completions(deployment).if_offered()
            experiment = Placement(deployment, judge, asking, requests, modes, completions)
            return await experiment.report(run, items)

    execute(measure, out, concurrency)
