"""Every key of a profile, with its default."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from loadchaos.data.baseline import FeatureName
from loadchaos.data.codes import Code
from loadchaos.data.finding import Severity
from loadchaos.data.op import Api, Expect, Op
from loadchaos.data.units import Bytes, Count, FilePath, Json, Seconds, Share, Span

Positive = Annotated[float, Meta(gt=0)]
Natural = Annotated[int, Meta(ge=0)]
Language = Literal["english", "chinese", "russian", "arabic", "hindi", "emoji"]
Format = Literal["json_object", "json_schema", "regex", "choice", "grammar"]
ToolChoice = Literal["auto", "required", "named"]

DEFAULT_DURATION_S = 60.0
DEFAULT_CONCURRENCY = 8


class Target(Struct, frozen=True):
    """The server under test."""

    url: str = ""
    """There is no default: load goes only where you name."""
    model: str = ""
    """The default is the first of /v1/models."""
    api_key_env: str = "OPENAI_API_KEY"
    """The variable that holds the key."""
    headers: dict[str, str] = {}
    """Sent with every request, probes included."""
    extra: Json = {}
    """Merged into every request's body, probes included; null removes a field."""
    launch: str = ""
    """A shell command that runs the server in the foreground. loadchaos starts, watches and restarts it."""
    restart: str = ""
    """A shell command that restarts a server run by something else."""
    max_restarts: Natural = 3
    ready_timeout: Seconds = 600.0
    """How long a launched or restarted server may take to answer."""
    log: FilePath = ""
    """The log file of a server started elsewhere."""
    logs: dict[str, str] = {}
    """Shell commands that print logs, by label. Each is started again when it ends."""
    health_url: str = ""
    """The default is /health beside /v1."""
    metrics_url: list[str] = []
    """One URL, or one for each replica. The default is /metrics beside /v1."""
    replicas: Count = 1
    """Behind a balancer, probes are repeated so as to reach each."""
    replica_header: str = ""
    """A response header that names the replica, to split figures by."""
    context: Natural = 0
    """The context length in tokens, where the server does not say."""
    stop_token_ids: list[int] = []
    """The model's own stop ids, for the `stop-token` ingredient."""
    ca_file: FilePath = ""
    client_cert: FilePath = ""
    client_key: FilePath = ""
    insecure: bool = False
    """Do not verify the server's certificate."""
    notes: dict[str, str] = {}
    """Shown in reports: the image, the flags."""


class Stage(Struct, frozen=True):
    """A stretch of load at one level."""

    duration: Seconds
    concurrency: Count | None = None
    rate: Positive | None = None
    ramp: bool = False
    """Move steadily to this level from the previous stage's, or from nothing."""


class Load(Struct, frozen=True):
    """How much is sent: one of concurrency, rate and stages."""

    duration: Seconds | None = None
    """1m, unless `requests`, `stages` or scripts alone end the run. With stages, they are scaled to fit."""
    requests: Count | None = None
    concurrency: Count | None = None
    """Closed loop: this many clients. The default is 8."""
    rate: Positive | None = None
    """Open loop: this many arrivals a second, whatever the server does."""
    arrivals: Literal["constant", "poisson", "bursts"] = "poisson"
    burst: Count = 10
    """Arrivals in each burst."""
    stages: list[Stage] = []
    max_in_flight: Count = 10_000
    """In open loop, arrivals beyond this wait, and are recorded as late."""


class Sweep(Struct, frozen=True):
    """One setting stepped through a range, again and again, to find where a fault starts."""

    over: Literal["prompt_tokens", "max_tokens"]
    start: Count
    stop: Count
    step: Count = 1


class Workload(Struct, frozen=True):
    """One kind of request in the mix."""

    kind: Literal["chat", "structured", "tools", "custom"] = "chat"
    name: str = ""
    """The default is the kind, numbered if it repeats."""
    weight: Positive = 1.0
    stream: Share | None = None
    """The share streamed: 0.8, or for `custom` what the body says."""
    max_tokens: Span | None = None
    """32 to 256 for chat, enough for the answer in structured and tools, and for `custom` what the body says."""
    prompt_tokens: Span = (8, 48)
    """Of filler text, counted as words."""
    languages: list[Language] = field(default_factory=lambda: ["english"])
    model: str = ""
    api: Api = "chat"
    extra: Json = {}
    """Merged into the body; null removes a field."""
    headers: dict[str, str] = {}
    ingredients: dict[str, Share] = {}
    """Hunt ingredients, each with the share of requests that gets it."""
    sweep: Sweep | None = None
    turns: Span = (1, 1)
    """chat: user messages in the conversation."""
    prefix_tokens: Count = 64
    """The length of the prefix that the `shared-prefix` ingredient adds."""
    formats: list[Format] = field(default_factory=lambda: ["json_object", "json_schema"])
    """structured: the constraints to use."""
    depth: Span = (1, 3)
    """structured and tools: the nesting of schemas; 1 is flat."""
    tool_choice: list[ToolChoice] = field(default_factory=lambda: ["auto", "required", "named"])
    """tools: the forms to use."""
    parallel: Share = 0.2
    """tools: the share that asks for two calls."""
    no_parameters: Share = 0.15
    """tools: the share whose tool has no parameters."""
    second_turn: Share = 0.25
    """tools: the share followed by a turn that returns the call's result."""
    body: Json | None = None
    """custom: a request body."""
    file: FilePath = ""
    """custom: request bodies, OpenAI batch lines or ShareGPT conversations (JSON, JSON Lines), or a prompt a line."""
    expect: Expect = Expect()
    """custom: what each reply must satisfy."""


class Chaos(Struct, frozen=True):
    """How clients and processes misbehave."""

    cancel: Share = 0.3
    """The share of requests whose client leaves; 0 also turns off scripted kills and cancel probes."""
    reset: Share = 0.5
    """The share of those that leave by RST rather than FIN."""
    processes: list[Literal["kill", "pause"]] = []
    """Faults to inject into a child of the launched server, once each, after the load."""


class Script(Struct, frozen=True):
    """Named requests, sent and killed at set times or on each other's events."""

    steps: list[Op]
    name: str = ""
    repeat: Count = 1


class Hunt(Struct, frozen=True):
    """Limits on hunting. A hunt may crash the target."""

    exclude: list[str] = []
    """Ingredients never to use."""
    max_concurrency: Count = 64
    max_tokens: Count | None = None
    """A cap on every request's output."""
    max_prompt_tokens: Count | None = None
    stop_on_first: bool = False
    """End at the first error finding."""


class Patience(Struct, frozen=True):
    """Left out, each is derived from the measured baseline and the load."""

    first_token: Seconds | None = None
    """Silence before the first token."""
    token_gap: Seconds | None = None
    """Silence inside a stream."""
    drain: Seconds | None = None
    """For the server to go idle once its clients are gone."""


class Limits(Struct, frozen=True):
    """The longest that each percentile may be."""

    p50: Seconds | None = None
    p90: Seconds | None = None
    p95: Seconds | None = None
    p99: Seconds | None = None


class Slo(Struct, frozen=True):
    """Thresholds; missing one is an `slo` error."""

    workload: str = ""
    """The default is the whole load."""
    ttft: Limits = Limits()
    itl: Limits = Limits()
    tpot: Limits = Limits()
    e2e: Limits = Limits()
    min_tokens_per_s: Positive | None = None
    min_requests_per_s: Positive | None = None
    max_error_rate: Share | None = None
    max_shed_rate: Share | None = None


class Rule(Struct, frozen=True):
    """A change to the verdict on findings of one code."""

    code: Code
    matching: str = ""
    """Only findings whose title, cause or evidence holds this text."""
    severity: Severity | None = None
    tolerate: Share | None = None
    """A warning as long as its rate is at most this."""
    mute: str = ""
    """The reason why this known finding does not fail the run."""


class Notify(Struct, frozen=True):
    """Who is told of a run that does not pass."""

    webhook: str = ""
    """Gets a JSON POST."""


class Recording(Struct, frozen=True):
    """What the run's folder keeps."""

    exchanges: Bytes = 100_000_000
    """The disk space for whole requests and replies; 0 keeps only evidence and samples."""


class Profile(Struct, frozen=True):
    """What to send to which server, and how to judge it."""

    description: str = ""
    seed: int | None = None
    """Fixes each request's body and cancel point, not its timing. The default is random."""
    mode: Literal["load", "hunt", "nightly"] = "load"
    target: Target = field(default_factory=Target)
    load: Load = field(default_factory=Load)
    workloads: list[Workload] = []
    """The default is chat, structured and tools at 6:2:2, unless there are scripts."""
    scripts: list[Script] = []
    """Run one after another: alone, or over the workloads if there are any."""
    chaos: Chaos = field(default_factory=Chaos)
    hunt: Hunt = field(default_factory=Hunt)
    patience: Patience = Patience()
    probes: bool = True
    """False leaves out feature probes, cancel probes and the known-good requests during the load."""
    require: list[FeatureName] = []
    """Features that the server must enforce."""
    slo: list[Slo] = []
    findings: list[Rule] = []
    workers: Count | None = None
    """The default is as many as the load needs and the cores allow."""
    notify: Notify = Notify()
    record: Recording = Recording()
