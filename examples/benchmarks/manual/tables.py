"""The tables of each section, as paragraphs of Markdown. Rows follow the cases in the results."""

import collections
import re
from collections.abc import Iterator

from examples.benchmarks.manual import columns as c
from examples.benchmarks.manual.results import Record, Results, figures

_DONATED, _PACKED, _PLAIN = "jax.jit donated", "jf.jit packed", "jf.jit plain"
_GRAPH = "torch CUDA graph"

# For each part of a case's name. Any other part is shown as it is.
_WORDS = {
    "cpu-mlp": "MLP of 16 blocks",
    "deep-mlp": "Deep MLP",
    "nano-gpt": "Nano GPT",
    "resnet50": "ResNet-50",
    "gpt2": "GPT-2 small",
    "gpt": "GPT",
    "bert": "BERT",
    "window": "Sliding window",
    "segments": "Packed documents",
    "vit": "ViT",
    "densenet": "DenseNet",
    "adamw": "AdamW",
    "masked-adamw": "AdamW, decay on matrices",
    "random-mask": "AdamW, random mask",
    "clip-adamw": "clip + AdamW",
    "lamb": "LAMB",
    "lars": "LARS",
    "adafactor": "Adafactor",
    "muon": "Muon",
    "cpu": "35 x 20 x 256",
    "optimized-lstm": "`OptimizedLSTMCell`",
    "lstm": "`LSTMCell`",
    "gru": "`GRUCell`",
    "relu": "ReLU RNN",
    "layer-norm-lstm": "Layer-norm LSTM",
    "slstm": "sLSTM",
}


def _label(record: Record) -> str:
    name = re.sub(r"length(\d+)-batch(\d+)-width", r"\1x\2x", record["case"])
    words = {**_WORDS, "lstm": "LSTM", "gru": "GRU"} if record["workload"] == "cells" else _WORDS
    label = ", ".join(words.get(part, part) for part in name.split("/"))
    return re.sub(r"(?<=\d)x(?=\d)", " x ", label)


def _having(results: Results, contender: str) -> list[Record]:
    return [x for x in results["cases"] if any(row["name"] == contender for row in x["contenders"])]


def _train_step_columns() -> dict[str, c.Column]:
    return {
        "Model": _label,
        "`jax.jit`": c.time(_DONATED),
        "Packed": c.time_and_speedup(_PACKED),
        "Plain": c.time_and_speedup(_PLAIN),
        "Control": c.speedup(f"{_DONATED} again"),
        "Kernels": c.kernels(_DONATED, _PACKED),
        "Peak MiB": c.mebibytes("peak_bytes", _DONATED, _PACKED),
    }


def train_steps(results: Results) -> Iterator[str]:
    """With packed state and with plain state."""
    yield c.table(results["cases"], _train_step_columns())


def transformers(results: Results) -> Iterator[str]:
    """Train steps, with the memory that their scores took."""
    temporary = {"Temporary MiB": c.mebibytes("temp_bytes", _DONATED, _PACKED)}
    yield c.table(results["cases"], _train_step_columns() | temporary)


def updates(results: Results) -> Iterator[str]:
    """Under `jf.jit`, and then with only the optimizer's state flat."""
    yield c.table(
        results["cases"],
        {
            "Tree, optimizer": _label,
            "optax": c.time(_DONATED),
            "Packed": c.time_and_speedup(_PACKED),
            "Plain": c.speedup(_PLAIN),
            "Control": c.speedup(f"{_DONATED} again"),
            "torch fused": c.time("torch fused"),
            "Floor": c.floor,
            "Empty call": c.time("empty call"),
            "Kernels": c.kernels(_DONATED, _PACKED),
            "Peak MiB": c.mebibytes("peak_bytes", _DONATED, _PACKED),
        },
    )
    yield c.table(
        results["cases"],
        {
            "Tree, optimizer": _label,
            "`jf.fuse`": c.time_and_speedup("jf.fuse"),
            "`optax.flatten`": c.time_and_speedup("optax.flatten"),
            "Temporary MiB, `jf.fuse`": c.mebibytes("temp_bytes", "jf.fuse"),
            "Temporary MiB, `optax.flatten`": c.mebibytes("temp_bytes", "optax.flatten"),
        },
    )


def networks(results: Results) -> Iterator[str]:
    """Recurrent layers, beside each way to call cuDNN."""
    yield c.table(
        _having(results, "jf.jit"),
        {
            "Case": _label,
            "`jax.jit`": c.time("jax.jit"),
            "`jf.jit`": c.time_and_speedup("jf.jit"),
            "`jax.experimental.rnn`": c.time("jax.experimental.rnn"),
            "torch cuDNN": c.time("torch cuDNN"),
            "cuDNN as a CUDA graph": c.time(_GRAPH),
            "Share of its time": c.share("jf.jit", _GRAPH),
            "Kernels, per step": c.total_per_step,
            "Temporary MiB": c.mebibytes("temp_bytes", "jax.jit", "jf.jit"),
            "Peak MiB": c.mebibytes("peak_bytes", "jax.jit", "jf.jit"),
        },
    )
    if any(map(c.total_per_step, results["cases"])):
        yield '"Kernels, per step" is one step of one layer, forward and backward together.'


def scans(results: Results) -> Iterator[str]:
    """One row for both forms of a loop."""
    by_name = {record["case"]: record for record in results["cases"]}

    def by_hand(record: Record) -> str:
        other = by_name.get(record["case"].partition("/")[0] + "/batched")
        return c.speedup("jf.jit")(other) if other else ""

    yield c.table(
        [record for name, record in by_name.items() if not name.endswith("/batched")],
        {
            "Loop": lambda record: f"`{record['case'].partition('/')[0]}`",
            "`jax.jit`": c.time("jax.jit"),
            "`jf.jit`": c.time_and_speedup("jf.jit"),
            "By hand": by_hand,
            "`unroll=16`": c.time("unroll=16"),
            "`associative_scan`": c.time("associative_scan"),
            "torch": c.time("torch"),
            "Floor": c.floor,
            "Kernels, per step": c.per_step,
            "Peak MiB": c.mebibytes("peak_bytes", "jax.jit", "jf.jit"),
        },
    )
    if any(map(c.floor, results["cases"])):
        yield '"Floor" is the [memory floor](harness.md#floors).'
    if any(map(c.per_step, results["cases"])):
        yield '"Kernels, per step" has the time of each generated kernel, in the order of launch.'


def models(results: Results) -> Iterator[str]:
    """Recurrent layers, then train steps; then how long each took to compile, if one at a time."""
    yield from networks(results)
    yield c.table(_having(results, _PACKED), _train_step_columns())
    if not results["compile_times_concurrent"]:

        def seconds(*contenders: str) -> c.Column:
            return c.change(lambda row: c.number(row["trace_s"] + row["compile_s"]), *contenders)

        def compiling(record: Record) -> str:
            return seconds("jax.jit", "jf.jit")(record) or seconds(_DONATED, _PACKED)(record)

        yield c.table(results["cases"], {"Case": _label, "Trace and compile, s": compiling})


def masks(results: Results) -> Iterator[str]:
    """`sequence_mask`, and the same masking as a loop."""
    by_name = {record["case"]: record for record in results["cases"]}

    def of_loop(column: c.Column) -> c.Column:
        return lambda record: column(by_name[record["case"].replace("mask", "loop")])

    yield c.table(
        _having(results, "jf.sequence_mask"),
        {
            "Case": lambda record: record["case"].removeprefix("mask ").replace(" ", ", ", 1),
            "`sequence_mask`": c.with_device_time(c.time, "jf.sequence_mask"),
            "`jnp.where`": c.with_device_time(c.time, "jnp.where"),
            "A copy": c.with_device_time(c.time, "copy (negation)"),
            "torch `masked_fill`": c.with_device_time(c.time, "torch masked_fill"),
            "Loop, `jax.jit`": of_loop(c.with_device_time(c.time, "jax.jit")),
            "Loop, `jf.jit`": of_loop(c.with_device_time(c.time_and_speedup, "jf.jit")),
        },
    )


def sequence_ops(results: Results) -> Iterator[str]:
    """Each beside its fastest plain spelling."""
    by_name = {record["case"]: record for record in results["cases"]}
    ops = dict.fromkeys(name.split()[0] for name in by_name)
    rows = [
        [f"`sequence_{op}`"]
        + [_ours_and_plain(by_name[f"{op} {way}"], op) for way in ("forward", "with backward")]
        for op in ops
    ]
    headings = "Op", "Forward: ours / plain", "With backward: ours / plain"
    yield c.markdown(headings, [row for row in rows if any(row[1:])])


def _ours_and_plain(record: Record, op: str) -> str:
    ours = f"jf.sequence_{op}"
    others = [figures(record, row["name"]) for row in record["contenders"] if row["name"] != ours]
    times = [row["wall_us"] for row in others if row]
    return f"{c.time(ours)(record)} / {c.number(min(times))}" if times else ""


def sequence_attention(results: Results) -> Iterator[str]:
    """Its contenders, and its time over that of the call that it wraps."""
    yield from contenders(results)
    (record,) = results["cases"]
    if share := c.share("jf.sequence_attention", "bare cuDNN with lengths")(record):
        yield f"`jf.sequence_attention` takes {share} times as long as bare cuDNN."


def overhead(results: Results) -> Iterator[str]:
    """A warm call; then a table of seconds for the cases of each line-up of contenders."""
    yield from contenders({"cases": [x for x in results["cases"] if "/" not in x["case"]]})
    line_ups = collections.defaultdict(list)
    for record in results["cases"]:
        if "/" in record["case"]:
            line_ups[tuple(row["name"] for row in record["contenders"])].append(record)
    for names, records in line_ups.items():
        yield c.table(records, {"Case": _sized} | {f"{x}, s": c.seconds(x) for x in names})


def _sized(record: Record) -> str:
    return record["case"].replace("/", ", ").replace("-", " ").capitalize()


def contenders(results: Results) -> Iterator[str]:
    """A row for each contender, where cases have contenders of their own."""
    rows = []
    for record in results["cases"]:
        for n, name in enumerate(row["name"] for row in record["contenders"]):
            time = c.time_and_speedup(name) if n else c.time(name)
            sizes = [c.mebibytes(key, name)(record) for key in ("temp_bytes", "peak_bytes")]
            case = "" if n or len(results["cases"]) == 1 else record["case"]
            rows.append([case, name, time(record), *sizes])
    yield c.markdown(("Case", "Contender", "Time", "Temporary MiB", "Peak MiB"), rows, labels=2)
